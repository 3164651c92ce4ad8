#!/usr/bin/env bash
# Checks and times this checkout on a machine that has a GPU, torch and the other dependencies. It needs no network.
set -uo pipefail

usage() {
  cat <<'END'
usage: scripts/gpu.sh [STAGE [NAME ...]] ...       with no stage, all of them

  install                 only install the checkout, which every other stage does first
  tests                   the tests marked `gpu`
  regressions             tests/cases/regressions.py against eager
  scoreboard [NAME ...]   time workloads or groups, and hold them against their targets
  models [NAME ...]       time whole models
  zoo [NAME ...]          time the zoo of models, or `cousins` or `unseen` ones, and say how far each is from float32
  compile-time [NAME ...] cold and warm compile times of workloads, groups or models
  shapes [NAME ...]       our choice of matmul against the library, on transformer layers
  attention [NAME ...]    our choice of attention against the library's
  convolution [NAME ...]  our choice of convolution against the library's
  cliffs [SEEDS ...]      time random programs, such as 17 or 0:150, and list the worst
  sizes                   a matmul at every size from 1481 to 1544, with a plot
  autotune-time [NAME ...] how long max-autotune takes, cold and in a second process

RESULTS   the folder for the log and the figures (build/results)
AGAINST   the contenders to time (eager ingot)
JOBS      how many tests or compilations run side by side (a quarter of the cores, and for cliffs all but two)
LIMIT     the seconds after which a model of the zoo prints its stacks and fails (900)
PEERS     an earlier cliffs.jsonl, for the times of the peers that AGAINST leaves out
PYTHON    the interpreter to install into and run (python3)
END
}

checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
jobs=${JOBS:-$((($(nproc) + 3) / 4))}
read -ra against <<<"${AGAINST:-eager ingot}"

is_stage() { [[ $1 =~ ^(install|tests|regressions|sizes)$ ]] || takes_names "$1"; }
takes_names() { [[ $1 =~ ^(scoreboard|models|zoo|compile-time|shapes|attention|convolution|cliffs|autotune-time)$ ]]; }

# Runs benchmarks/$1.py on the names that follow, into a fresh $1.jsonl.
benchmark() {
  local script=$1
  shift
  : >"$results/$script.jsonl"
  "$python" "benchmarks/$script.py" --json "$results/$script.jsonl" "${flags[@]}" ${1:+--only} "$@"
}

run_stage() {
  local stage=$1 flags=(--against "${against[@]}") contender
  shift
  case $stage in
    install) "$python" -m ingot doctor ;;
    tests) "$python" -m pytest -q -m "gpu and not slow" -n "$jobs" --dist worksteal --tb=short ;;
    regressions) "$python" tests/cases/check.py tests/cases/regressions.py --backend ingot --device cuda ;;
    scoreboard)
      flags+=(--import frontier)
      benchmark scoreboard "$@" && "$python" benchmarks/judge.py "$results/scoreboard.jsonl" "$@"
      ;;
    zoo) flags+=(--jobs "$jobs" ${1:+--import more_models} ${LIMIT:+--seconds "$LIMIT"}) && benchmark zoo "$@" ;;
    models) benchmark models "$@" ;;
    shapes) flags=(--jobs "$jobs") && benchmark matmul_shapes "$@" ;;
    attention | convolution) flags=(--jobs "$jobs") && benchmark "${stage}_choice" "$@" ;;
    cliffs) flags+=(${JOBS:+--jobs "$JOBS"} ${peers:+--peers "$peers"}) && benchmark cliffs "$@" ;;
    sizes) flags=(--jobs "$jobs" --plot "$results/size_sweep.svg") && benchmark size_sweep ;;
    autotune-time) flags=() && benchmark autotune_time "$@" ;;
    compile-time)
      flags=(--jobs "$jobs" --against)
      for contender in "${against[@]}"; do [[ $contender == eager ]] || flags+=("$contender"); done
      benchmark compile_time "$@"
      ;;
  esac
}

# A stage that fails does not stop the later ones, but it fails the run.
run_all() {
  local failed=() words start
  "$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-build-isolation -e . || return
  while (($#)); do
    words=("$1")
    shift
    while (($#)) && ! is_stage "$1"; do words+=("$1") && shift; done
    echo "== ${words[*]}"
    start=$SECONDS
    run_stage "${words[@]}" || failed+=("${words[0]}")
    echo "== ${words[0]} took $((SECONDS - start)) s"
  done
  echo "== failed stages: ${failed[*]:-none}"
  ((${#failed[@]} == 0))
}

(($#)) || set -- install tests regressions scoreboard models zoo compile-time shapes attention convolution cliffs sizes autotune-time
stage=
for word; do
  if [[ $word == -h || $word == --help ]]; then
    usage && exit
  elif is_stage "$word"; then
    stage=$word
  elif ! takes_names "$stage"; then
    echo "unknown stage: $word" >&2 && usage >&2 && exit 2
  fi
done

results=$(realpath -m -- "${RESULTS:-$checkout/build/results}")
mkdir -p "$results" || exit
peers=${PEERS:+$results/peers.jsonl} # a copy, since the stage empties cliffs.jsonl
[[ -z $peers || $PEERS -ef $peers ]] || cp -- "$PEERS" "$peers" || exit
cd "$checkout" || exit
run_all "$@" 2>&1 | tee "$results/log.txt"
