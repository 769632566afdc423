#!/usr/bin/env bash
# Times test/clients/lattice.c in several ways, in turn, and prints "WAY MEASURE MEDIAN (LEAST-GREATEST) MB/s".
#
#   lattice.sh DIR ROUNDS WAY...    DIR is an empty directory, in which {node} stands for 0 to 3
#
# Direct ways:    raw strided romio ompio two-phase
# Through lexfs:  blocks posix interposer, and each as old-WAY through the binary $OLD
#
#   MEASURE   any of these, separated by spaces (default: write)
#               write  until fsync and close         cold  a read with new daemons and no page cache
#               held   no fsync, --drain background  warm  a second read, through the same daemons
#   LIMIT     seconds within which to stop, with fewer rounds if need be
#   GLOBAL    the lattice (default: 32.16.16.64; the last dimension must be a multiple of 8)
#   LEXFS     the binary (default: bin/lexfs), and FLAGS, more flags for its daemons
#
# Every other round runs backwards. Every file but raw's, which is in another order and is read back, is
# compared with one that belongs there. Every buffer that is read is checked. Needs Open MPI.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
dir=${1:?usage: lattice.sh DIR ROUNDS WAY...} rounds=${2:?how many rounds?}
shift 2
ways=("$@")
read -ra measures <<<"${MEASURE:-write}"
read -ra flags <<<"${FLAGS:-}"
work=$(mktemp -d -p /dev/shm)
programs=$(mktemp -d)
trap 'rm -rf "$work" "$programs"' EXIT
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 MPICC=mpicc.openmpi GLOBAL=${GLOBAL:-32.16.16.64}
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader # shared memory, and no time spent probing for networks

$MPICC -O2 -o "$programs/lattice" "$root/test/clients/lattice.c"
cat >"$work/rules.toml" <<RULES
[[array]]
blocks = "block.{rank}"
file = "lattice"
global = "$GLOBAL"
grid = [4, 2, 1, 1]
element = 576
order = "fortran"
rank_order = "fortran"
RULES
cat >"$programs/ranks" <<'RANKS'
#!/bin/sh -e
# ranks METHOD PATH VERB...
method=$1 path=${LEXFS_DIR:+$LEXFS_DIR/@n/}$2
shift 2
for verb; do
  mpiexec.openmpi --oversubscribe --mca mpi_yield_when_idle 1 -n 8 "$(dirname "$0")/lattice" \
    "$verb" "$method" "$GLOBAL" 4.2.1.1 576 0 "$path" 2 </dev/null
done
RANKS
chmod +x "$programs/ranks"
"$programs/ranks" strided "$work/right" write >/dev/null
romio=$(ompi_info --parsable | sed -n 's/^mca:io:\(romio[0-9]*\):.*/\1/p' | sort -u)

wants() { [[ " ${measures[*]} " == *" $1 "* ]]; }

# run WAY VERB... prints a line for each verb.
run() {
  local way=${1#old-} lexfs=${LEXFS:-$root/bin/lexfs} file=${dir//'{node}'/@n}/lattice job
  [[ $1 == old-* ]] && lexfs=${OLD:?$1 needs OLD, the path of a lexfs binary}
  shift
  job=("$lexfs" run "$dir" --local-nodes 4 --log-level warn "${flags[@]}")
  [[ $1 == hold ]] && job+=(--drain background)
  case $way in
    raw | strided) "$programs/ranks" "$way" "$file" "$@" ;;
    romio) OMPI_MCA_io=$romio "$programs/ranks" mpiio "$file" "$@" ;;
    ompio) OMPI_MCA_io=ompio "$programs/ranks" mpiio "$file" "$@" ;;
    two-phase) "$programs/ranks" twophase "$file" "$@" ;;
    blocks) "${job[@]}" --rules "$work/rules.toml" -- "$programs/ranks" blocks block.@r "$@" ;;
    posix) "${job[@]}" -- "$programs/ranks" strided lattice "$@" ;;
    interposer) "${job[@]}" --mpi -- "$programs/ranks" mpiio lattice "$@" ;;
    *) echo "unknown way: $way" >&2 && false ;;
  esac 2>"$work/log" || { cat "$work/log" >&2; return 1; }
}

# record WAY MEASURE... files one line of lattice's output under each measure.
record() {
  local way=$1 measure rate
  shift
  for measure; do
    read -r _ _ rate _
    echo "$rate" >>"$work/$way.$measure"
  done <"$work/lines"
}

evict() {
  for node in 0 1 2 3; do dd if="${dir//'{node}'/$node}/lattice" iflag=nocache count=0 status=none; done
}

verify_and_remove() {
  if [[ $1 != raw ]]; then
    dd if="${dir//'{node}'/0}/lattice" bs=4M status=none | cmp - "$work/right" >&2 || { echo "$1 wrote wrong bytes" >&2; return 1; }
  fi
  rm -f "${dir//'{node}'/0}"/lattice{,.json}
}

sample() {
  if wants held; then
    sync
    run "$1" hold >"$work/lines"
    record "$1" held
    [[ $1 != raw ]] || run raw read >/dev/null
    verify_and_remove "$1"
  fi
  wants write || wants cold || wants warm || return 0
  sync
  run "$1" write >"$work/lines"
  record "$1" write
  evict
  if wants warm; then
    run "$1" read read >"$work/lines"
    record "$1" cold warm
  elif wants cold || [[ $1 == raw ]]; then
    run "$1" read >"$work/lines"
    record "$1" cold
  fi
  verify_and_remove "$1"
}

longest=0
for ((round = 0; round < rounds && (round == 0 || SECONDS + longest < ${LIMIT:-1000000}); round++)); do
  began=$SECONDS
  for ((i = 0; i < ${#ways[@]}; i++)); do sample "${ways[round % 2 ? -1 - i : i]}"; done
  longest=$((SECONDS - began > longest ? SECONDS - began : longest))
done
for measure in "${measures[@]}"; do
  for way in "${ways[@]}"; do
    sort -n "$work/$way.$measure" | awk -v name="$way $measure" '{ rate[NR] = $1 }
      END { print name, (rate[int((NR + 1) / 2)] + rate[int(NR / 2) + 1]) / 2, "(" rate[1] "-" rate[NR] ") MB/s,", NR, "samples" }'
  done
done
