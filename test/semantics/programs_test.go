package semantics

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/hanwen/go-fuse/v2/posixtest"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// exceptions are the checks that docs/semantics.md explains.
var exceptions = map[string]func(*testing.T, string){
	"FcntlFlockLocksFile": func(t *testing.T, dir string) {
		first, second := create(t, dir+"/file"), create(t, dir+"/file")
		must(t, lockRange(fd(first), unix.F_SETLK, unix.F_WRLCK, 0, 0), lockRange(fd(second), unix.F_SETLK, unix.F_RDLCK, 0, 0))
	},
	"Tmpfile": func(t *testing.T, dir string) {
		_, err := unix.Open(dir, unix.O_TMPFILE|unix.O_RDWR, 0o600)
		refused(t, "O_TMPFILE", err, unix.EOPNOTSUPP)
	},
}

func TestPosixtest(t *testing.T) {
	job := start(t, 3, "--rules", rulesFile(t, `passthrough = ["passthrough/**"]`))
	for _, way := range []string{"shuffled", "passthrough"} {
		for i, name := range slices.Sorted(maps.Keys(posixtest.All)) {
			check := posixtest.All[name]
			if instead, ok := exceptions[name]; ok {
				check = instead
			}
			if way == "passthrough" && slices.Contains([]string{"OpenSymlinkRace", "DirSeek", "ReadDirBasic"}, name) {
				continue // slow, and about names alone
			}
			t.Run(way+"/"+name, func(t *testing.T) {
				dir := job.Path(i%3, way+"/"+name)
				must(t, os.MkdirAll(dir, 0o755))
				check(t, dir)
			})
		}
	}
}

func TestFioVerifiesFromAnotherNode(t *testing.T) {
	jobtest.Need(t, "fio")
	job := start(t, 3)
	shell(t, `
		fio() { command fio --minimal --name=job "$@" --filename=data --size=2m --offset_increment=2m --numjobs=2 \
			--verify=crc32c --verify_fatal=1 --verify_state_save=0; }
		for way in "--rw=randwrite --bs=4608" "--rw=write --bs=1m --end_fsync=1" "--rw=randwrite --bs=32k --direct=1 --ioengine=libaio --iodepth=4"; do
			fio $way --directory="$1"
			fio $way --directory="$2" --verify_only
			fio $way --directory="$3" --verify_only
			rm "$2/data"
		done`, job.Mounts[0], job.Mounts[1], job.Backing)
}

// everydayTools copies, archives and commits a tree, each step on another of the nodes $1 to $4, and
// compares the results with the original in the working directory.
const everydayTools = `
	export HOME=$PWD GIT_CONFIG_NOSYSTEM=1 GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@example.org GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@example.org
	listing() { (cd "$1" && find . -printf '%p %y %m %T@ %l\n' -type f -printf '%p %s %n\n' | sort); }
	alike() { diff -r --no-dereference tree "$1"; diff <(listing tree) <(listing "$1"); }

	mkdir -p tree/sub/deep tree/empty
	for i in 1 2 3 4 5 6; do seq $((i * i * 2000)) > "tree/sub/file $i"; done
	: > tree/nothing
	echo text > "tree/$(printf 'not\377utf-8')"
	seq 50000 > tree/sub/deep/locked && chmod 444 tree/sub/deep/locked
	printf '#!/bin/sh\necho ran\n' > tree/script && chmod 775 tree/script
	truncate -s 1M tree/sparse && echo end >> tree/sparse
	ln tree/script tree/twin
	ln -s sub/deep/locked tree/link
	find tree -exec touch -h -d '2001-02-03 04:05:06' {} +

	cp -a tree "$1/copy"
	alike "$2/copy"
	tar -C "$2/copy" -cSf "$3/tree.tar" .
	mkdir "$4/untarred" && tar -C "$4/untarred" -xpf "$1/tree.tar"
	alike "$3/untarred"
	test "$("$2/untarred/script")" = ran

	git -C "$1/copy" init -q
	git -C "$2/copy" add -A
	git -C "$3/copy" commit -qm first
	git -C "$4/copy" gc -q
	git clone -q "$1/copy" "$1/clone"
	git -C "$2/clone" fsck --full --strict
	test -z "$(git -C "$3/clone" status --porcelain)"
	diff -r --no-dereference -x .git -x empty tree "$4/clone"
	rm -rf "$2/clone" "$3/copy" "$4/tree.tar"
	test "$(ls -A "$1")" = untarred
`

func TestEverydayTools(t *testing.T) {
	jobtest.Need(t, "git", "tar")
	job := start(t, 4)
	shell(t, everydayTools+`alike "$5/untarred"`, append(job.Mounts, job.Backing)...)
}

func TestEverydayToolsAsAnOrdinaryUser(t *testing.T) {
	jobtest.NeedFUSE(t)
	jobtest.Need(t, "git", "tar", "fusermount3")
	if os.Geteuid() != 0 {
		t.Skip("every other test already runs as an ordinary user")
	}
	jobtest.Need(t, "unshare", "setpriv")
	home, err := os.MkdirTemp("", "user") // t.TempDir's parent is closed to others
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(home) })
	must(t, os.WriteFile(filepath.Join(home, "job"), []byte(`set -euo pipefail; set -- "$LEXFS_DIR"/{0,1,2,3}`+everydayTools+`
		echo secret > "$1/closed" && chmod 000 "$2/closed"
		if cat "$3/closed" || test -r "$4/closed"; then exit 1; fi
		chmod 200 "$1/closed" && echo more >> "$2/closed" && chmod 400 "$3/closed"
		test "$(xargs < "$4/closed")" = "secret more"
		if echo again > "$1/closed"; then exit 1; fi

		# Only the descriptor that made this file may write it, and its extents belong to all nodes.
		(umask 222 && seq 100000 > "$1/readonly")
		cmp <(seq 100000) "$2/readonly"
	`), 0o644))
	// /dev/fuse may be closed to users, so the job gets an open one in a mount namespace of its own.
	shell(t, `
		cd "$1" && cp "$2" lexfs && mkdir dev backing tmp && chown -R 65534:65534 .
		unshare --mount --propagation private bash -euc '
			mount -t tmpfs none dev && mknod -m 666 dev/fuse c 10 229 && mount --bind dev/fuse /dev/fuse
			TMPDIR=$PWD/tmp HOME=$PWD setpriv --reuid 65534 --regid 65534 --clear-groups \
				./lexfs run backing --local-nodes 4 --memory 64MiB --extent 64KiB -- bash job
			! grep "$PWD.*fuse.lexfs" /proc/self/mountinfo'
		diff -r --no-dereference tree backing/untarred
		cmp <(seq 100000) backing/readonly`, home, jobtest.Binary(t))
}

func TestProgramsRunFromTheMount(t *testing.T) {
	job := start(t, 2, "--drain", "background")
	shell(t, `
		cp "$(command -v bash)" "$1/bash"
		for rank in 1 2 3; do "$2/bash" -c 'readlink /proc/$$/exe; stat "$0" > /dev/null; readlink /proc/$$/exe; :' > "exe.$rank" & done
		wait
		test "$(cat exe.* | wc -l)" = 6 && test "$(sort -u exe.*)" = "$2/bash"

		# Another node puts a different program in the same file.
		cat "$(type -P echo)" > "$1/bash"
		test "$(exec -a echo "$2/bash" changed)" = changed
		chmod -x "$1/bash"
		if "$2/bash"; then exit 1; fi`, job.Mounts...)
}
