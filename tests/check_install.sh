#!/usr/bin/env bash
# Installs the last commit from its git URL and as a wheel, in a new environment outside the checkout, and
# has each installation serve a request: check_install.sh PYTHON
set -euo pipefail
python=$(realpath --no-symlinks "$1")
checkout=$PWD
work=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$work"' EXIT
cd "$work"

answers() {
  env/bin/launcher serve --model-id HuggingFaceTB/SmolLM2-135M-Instruct --port 0 --grpc-port 0 2>log &
  server=$!
  until address=$(grep -oP 'Ready: gRPC on \K[^,]+' log); do
    kill -0 "$server" || { server=; cat log; exit 1; }
    sleep 0.2
  done
  env/bin/launcher generate "The capital of France is" --max-new-tokens 2 --address "$address" | grep Paris
  kill "$server"
  wait "$server"
  server=
  rm log
}

"$python" -m venv env
install=(env/bin/pip install --quiet --constraint "$checkout/constraints.txt")

"${install[@]}" "git+file://$checkout"
answers

env/bin/pip uninstall --quiet --yes tokenloom-server
env/bin/pip wheel --quiet --no-deps --wheel-dir dist "git+file://$checkout"
"${install[@]}" dist/*.whl
answers

"$python" -m venv client
client/bin/pip install --quiet "git+file://$checkout#subdirectory=client" 'protobuf<6'
client/bin/python -c 'import tokenloom.v1.generation_pb2_grpc'
