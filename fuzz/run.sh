#!/usr/bin/env bash
# Fuzzes one parser with libFuzzer, starting from the recorded requests and replies. Needs a C++ compiler.
#   fuzz/run.sh request|stream [SECONDS]
set -euo pipefail
cd "$(dirname "$0")"
target=$1
mkdir -p "corpus/$target" artifacts

python3 - "$target" <<'PYTHON'
import json, pathlib, sys

target = sys.argv[1]
for recording in pathlib.Path("../protocol/recordings").glob("*.json"):
    for name, case in json.loads(recording.read_text()).items():
        choice = bytes(["chat" in case["path"]])
        seed = choice + json.dumps(case["request"]).encode() if target == "request" else choice + b"\1" + case["body"].encode()
        pathlib.Path(f"corpus/{target}/{recording.stem}-{name}").write_bytes(seed)
PYTHON

host=$(rustc -vV | sed -n 's/^host: //p')
RUSTFLAGS="--cfg fuzzing -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
  -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
  -Cllvm-args=-sanitizer-coverage-trace-compares" cargo build --release --target "$host" --bin "$target"
"target/$host/release/$target" "corpus/$target" -artifact_prefix=artifacts/ -max_len=4096 -timeout=10 -max_total_time="${2:-600}"
