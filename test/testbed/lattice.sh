#!/usr/bin/env bash
# Times test/clients/lattice.c writing in several ways, in turn, and prints each way's median MB/s.
#
#   lattice.sh DIR ROUNDS WAY...    DIR is an empty directory, in which {node} stands for 0 to 3
#
# The ways are raw and strided (direct), and blocks, posix, session and interposer (through bin/lexfs).
# Every file but raw's is read back directly and checked. Needs Open MPI.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
dir=${1:?usage: lattice.sh DIR ROUNDS WAY...} rounds=${2:?how many rounds?}
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 MPICC=mpicc.openmpi

$MPICC -O2 -o "$work/lattice" "$root/test/clients/lattice.c"
cat >"$work/rules.toml" <<RULES
[[array]]
blocks = "block.{rank}"
file = "lattice"
global = [32, 16, 16, 64]
grid = [4, 2, 1, 1]
element = 576
order = "fortran"
rank_order = "fortran"
RULES
cat >"$work/ranks" <<'RANKS'
#!/bin/sh
exec mpiexec.openmpi --oversubscribe --mca mpi_yield_when_idle 1 -n 8 "$(dirname "$0")/lattice" \
  "$1" "$2" 32.16.16.64 4.2.1.1 576 0 "${LEXFS_DIR:+$LEXFS_DIR/@n/}$3" 2
RANKS
chmod +x "$work/ranks"

file=${dir//'{node}'/@n}/lattice
mounted() {
  "$root/bin/lexfs" run "$dir" --local-nodes 4 "${@:3}" -- "$work/ranks" write "$1" "$2" 2>"$work/log" ||
    { cat "$work/log" >&2; return 1; }
}
for ((round = 0; round < rounds; round++)); do
  for way; do
    sync
    case $way in
      raw | strided) "$work/ranks" write "$way" "$file" ;;
      blocks) mounted blocks block.@r --rules "$work/rules.toml" ;;
      posix | session) mounted strided lattice --consistency "$way" ;;
      interposer) mounted mpiio lattice --mpi ;;
      *) echo "unknown way: $way" >&2 && exit 2 ;;
    esac | cut -d' ' -f3 >>"$work/$way.rates"
    [[ $way == raw ]] || "$work/ranks" read twophase "$file" >/dev/null
    rm -f "${dir//'{node}'/0}"/lattice{,.json}
  done
done
for way; do
  sort -n "$work/$way.rates" | awk -v way="$way" '{ rate[NR] = $1 } END { print way, rate[int((NR + 1) / 2)], "(" rate[1] "-" rate[NR] ")" }'
done
