#!/usr/bin/env bash
# Times small writes and small files through lexfs, with default settings, and prints medians and their ratios.
#
#   OLD=/path/to/old/lexfs small.sh [PART...]    all parts unless some are named
#
#   strided  runs of 4,608 bytes after a header of 1,001, against direct
#   tmpfs    the same on tmpfs, against a FUSE filesystem that discards its writes
#   ior      records of 47,008 bytes at one stride, against direct and OLD
#   random   runs of 4,608 bytes in random order, against OLD
#   stdio    fseek and fwrite of such runs (test/clients/stdio_shared.c), against OLD
#   files    1,000 files of 4 KiB from one process, against direct, and direct followed by an fsync of each
#   perrank  a file of 19 MB for each rank, against direct
#
#   LIMIT    seconds within which to stop, with fewer rounds if need be (default: 165). There is at least one
#   ROUNDS   the most rounds (default: 7)
#   SCALE    from 1 to 64: the amount of data, for a quick trial (default: 64, at which strided has 302 MB)
#   BED      a test bed that is up already, with 4 clients (default: one is made, on port $PORT or 24797)
#   LEXFS    the binary (default: bin/lexfs), and FLAGS, more flags for its daemons
#
# All parts but tmpfs are on GlusterFS, which needs root. There are 8 ranks on 4 nodes. The time runs from open to
# close, with an fsync except in stdio and files. Every other round runs backwards, and every file is read back
# without lexfs. Messages and bytes sent are all that the daemons sent to one another from their start, for each
# write and each byte that they took in. Needs Open MPI, Go and jq.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
export LEXFS=${LEXFS:-$here/../../bin/lexfs} SCALE=${SCALE:-64} LC_ALL=C
read -ra flags <<<"${FLAGS:-}"
(($#)) || set -- strided tmpfs ior random stdio files perrank

declare -A rivals=([strided]=direct [tmpfs]=discard [ior]="direct old" [random]=old [stdio]=old [files]="direct synced" [perrank]=direct)
samples=()
for part; do
  [[ ${rivals[$part]:-} ]] || { echo "unknown part: $part" >&2; exit 2; }
  [[ ${rivals[$part]} != *old ]] || command -v "${OLD:-}" >/dev/null || { echo "$part needs OLD, the path of a lexfs binary" >&2; exit 2; }
  for way in lexfs ${rivals[$part]}; do samples+=("$part $way"); done
done

work=$(mktemp -d) memory=$(mktemp -d -p /dev/shm)
trap '[[ ! -d $work/bed ]] || "$here/gluster.sh" down "$work/bed"; rm -rf --one-file-system "$work" "$memory"' EXIT
bed=${BED:-$work/bed}
[[ ${BED:-} || $* == tmpfs ]] || "$here/gluster.sh" up "$bed" 4 "${PORT:-24797}"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader

for program in lattice stdio_shared; do mpicc.openmpi -O2 -o "$work/$program" "$here/../clients/$program.c"; done
[[ $* != *tmpfs* ]] || go build -C "$here" -o "$work/discard" ./discard
head -c $((SCALE * 1000 / 64 * 4096)) /dev/urandom >"$work/contents"
cat >"$work/client" <<'CLIENT'
#!/usr/bin/env bash
# client PART [DIR] writes under DIR, in which @n stands for the node, or else through lexfs.
set -euo pipefail
here=$(dirname "$0") dir=${2:-$LEXFS_DIR/@n}
ranks() { mpiexec.openmpi --oversubscribe --mca mpi_yield_when_idle 1 -n 8 "$@" </dev/null; }
case $1 in
  strided | tmpfs) ranks "$here/lattice" write strided "32.16.16.$SCALE" 4.2.1.1 576 1001 "$dir/data" 2 ;;
  ior) ranks "$here/lattice" write strided "8.$((SCALE * 6)).1.1" 8.1.1.1 47008 0 "$dir/data" 2 ;;
  random) ranks "$here/lattice" write random "32.16.4.$SCALE" 4.2.1.1 576 1001 "$dir/data" 2 ;;
  stdio) ranks bash -c 'exec "$0" "${1/@n/$((OMPI_COMM_WORLD_RANK / 2))}" 4608 $((SCALE * 8))' "$here/stdio_shared" "$dir/data" ;;
  perrank) ranks "$here/lattice" write blocks "32.16.8.$SCALE" 4.2.1.1 576 0 "$dir/data.@r" 2 ;;
  files)
    began=$EPOCHREALTIME
    split -b 4096 -a 3 "$here/contents" "${dir/@n/0}/data"
    [[ -z ${SYNC:-} ]] || sync "${dir/@n/0}"/data*
    awk -v from="$began" -v to="$EPOCHREALTIME" 'BEGIN { print int(ENVIRON["SCALE"] * 1000 / 64) / (to - from), "files/s" }'
    ;;
esac
[[ ${2:-} ]] || "$LEXFS" status "$LEXFS_DIR/0" --json |
  jq -r '"\(([.peers[].wire.MessagesSent] | add) / .total.writes_in) messages/write",
    "\(([.peers[].wire.BytesSent] | add) / .total.bytes_in * 100) %sent"'
CLIENT
chmod +x "$work/client"

# What belongs in the files is what the same client writes to a local directory.
for part; do
  mkdir -p "$memory/$part"
  "$work/client" "$part" "$memory/$part" >/dev/null
  cat "$memory/$part"/data* | cksum >"$work/$part.right"
  rm -r "${memory:?}/$part"
done
mkdir "$memory"/{0,1,2,3}

# run PART WAY DIR prints the client's figures. DIR has an entry for each node.
run() {
  local lexfs=$LEXFS backing="$3/{node}/small" command=("$work/client" "$1")
  [[ $1 != tmpfs ]] || backing=$3/0/small
  [[ $2 != old ]] || lexfs=$OLD
  case $2 in
    direct) "${command[@]}" "$3/@n/small" ;;
    synced) SYNC=yes "${command[@]}" "$3/@n/small" ;;
    discard)
      command+=("$3/@n")
      for node in 0 1 2 3; do command=("$work/discard" "$3/$node" "${command[@]}"); done
      "${command[@]}"
      ;;
    *) LEXFS=$lexfs "$lexfs" run "$backing" --local-nodes 4 --log-level warn "${flags[@]}" -- "${command[@]}" ;;
  esac 2>"$work/log" || { cat "$work/log" >&2; echo "$1 failed in the way $2" >&2; return 1; }
}

sample() {
  local dir=$bed sum bytes
  [[ $1 != tmpfs ]] || dir=$memory
  mkdir "$dir/0/small"
  sync -f "$dir"
  run "$1" "$2" "$dir" >"$work/lines"
  read -r sum bytes <"$work/$1.right"
  case $1.$2 in
    *.discard) awk -v want=$((bytes - 1001)) '$1 == "discarded" { got += $2 } END { exit got != want }' "$work/lines" ;;
    tmpfs.*) [[ $(cksum <"$dir/0/small/data") == "$sum $bytes" ]] ;;
    *) [[ $(cat "$dir"/3/small/data* | cksum) == "$sum $bytes" ]] ;;
  esac || { echo "$1 wrote wrong bytes in the way $2" >&2; return 1; }
  rm -r "$dir/0/small"
  grep -Eo '[0-9.e+-]+ (MB/s|files/s)' "$work/lines" >>"$work/$1.$2.speed"
  grep 'messages/write' "$work/lines" >>"$work/$1.$2.messages" || true # only lexfs has any
  grep '%sent' "$work/lines" >>"$work/$1.$2.sent" || true
}

longest=0
for ((round = 0; round < ${ROUNDS:-7} && (round == 0 || SECONDS + longest < ${LIMIT:-165}); round++)); do
  began=$SECONDS
  for ((i = 0; i < ${#samples[@]}; i++)); do
    read -r part way <<<"${samples[round % 2 ? -1 - i : i]}"
    sample "$part" "$way"
  done
  longest=$((SECONDS - began > longest ? SECONDS - began : longest))
done

# median FILE prints "MEDIAN (LEAST-GREATEST) UNIT", or nothing for no samples.
median() {
  sort -g "$1" | awk '{ x[NR] = $1; unit = $2 }
    END { if (NR) printf "%.4g (%.4g-%.4g) %s", (x[int((NR + 1) / 2)] + x[int(NR / 2) + 1]) / 2, x[1], x[NR], unit }'
}

echo "Medians of $round rounds, all bytes verified:"
for part; do
  for way in lexfs ${rivals[$part]}; do
    figures=$work/$part.$way
    printf '  %-8s %-8s %-32s %-44s %s\n' "$part" "$way" "$(median "$figures.speed")" "$(median "$figures.messages")" "$(median "$figures.sent")"
  done
done
echo "Speed of lexfs:"
for part; do
  for way in ${rivals[$part]}; do
    awk -v ours="$(median "$work/$part.lexfs.speed")" -v theirs="$(median "$work/$part.$way.speed")" -v part="$part" -v way="$way" \
      'BEGIN { printf "  %-8s %5.2f times %s, or %.2f of its time\n", part, ours / theirs, way, theirs / ours }'
  done
done
