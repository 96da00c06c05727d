#!/usr/bin/env bash
# Builds a wheel from the last commit's git URL, installs it in a new environment outside the checkout, and has
# it serve a request. Then installs the client alone, beside an old protobuf: check_install.sh PYTHON
set -euo pipefail
python=$("$1" -c 'import sys; print(sys.executable)')
checkout=$PWD
work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; wait; rm -rf "$work"' EXIT
cd "$work"

"$python" -m venv server
# `make install` has compiled the other paths, by the same rules. Two tokens need no fast kernels.
server/bin/pip wheel --quiet --no-deps -C cmake.define.PORTABLE_ONLY=ON -C cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1 \
  --wheel-dir dist "git+file://$checkout"
server/bin/pip install --quiet --no-compile --constraint "$checkout/constraints.txt" dist/*.whl
"$python" -m venv client
client/bin/pip install --quiet "git+file://$checkout#subdirectory=client" 'protobuf<6'

server/bin/launcher serve --model-id HuggingFaceTB/SmolLM2-135M-Instruct --kernel-path portable --port 0 --grpc-port 0 2>log &
until address=$(grep -soP 'Ready: gRPC on \K[^,]+' log); do
  kill -0 $! || { cat log; exit 1; }
  sleep 0.2
done
server/bin/launcher generate "The capital of France is" --max-new-tokens 2 --address "$address" | grep Paris
client/bin/python -c "import tokenloom; print(tokenloom.Client('$address').generate('1, 2, 3,', max_new_tokens=2).text)" | grep 4
