# docker build --build-arg TORCH_INDEX_URL=<the index of torch's CPU builds> --tag tokenloom .
# docker build --build-arg VARIANT=cuda --tag tokenloom:cuda .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
RUN python -m venv /opt/tokenloom
ENV PATH=/opt/tokenloom/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

# The variants differ chiefly in torch, whose CUDA build brings its own libraries. It is pip's default, and is
# several gigabytes larger, so the CPU variant must not get it by mistake.
ARG VARIANT=cpu
ARG TORCH_INDEX_URL
COPY constraints.txt .
RUN case "$VARIANT" in \
      cpu) : "${TORCH_INDEX_URL:?give the index of the CPU builds of torch with --build-arg}" ;; \
      cuda) ;; \
      *) echo "VARIANT must be cpu or cuda" >&2; exit 1 ;; \
    esac \
 && pip install --constraint constraints.txt ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} torch \
 && found=$(python -W ignore -c 'import torch; print("cuda" if torch.version.cuda else "cpu")') \
 && if [ "$found" != "$VARIANT" ]; then echo "The index gave the $found build of torch" >&2; exit 1; fi

COPY . .
RUN pip install --constraint constraints.txt '.[gcs,s3]'

FROM ${BASE}
# Triton builds its launchers at run time.
ARG VARIANT=cpu
RUN if [ "$VARIANT" = cuda ]; then \
      apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists; \
    fi
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp tokenloom \
 && install --directory --owner 10001 --group 10001 /data
COPY --from=build /opt/tokenloom /opt/tokenloom
# The server writes only to /data and /tmp.
ENV PATH=/opt/tokenloom/bin:$PATH HF_HOME=/data HOME=/tmp
USER 10001:10001
EXPOSE 50051 3000
ENTRYPOINT ["launcher"]
CMD ["serve", "--hostname", "0.0.0.0"]
