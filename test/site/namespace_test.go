package site_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/hanwen/go-fuse/v2/fs"
	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// hideHelper is a line for root, after which a machine has no fusermount3.
const hideHelper = `mount --bind /dev/null "$(command -v fusermount3)"`

// openMPI lets Open MPI run on a machine that has only loopback and few cores.
const openMPI = `export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_mpi_yield_when_idle=1 \
OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader,tcp OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_oob_tcp_if_include=lo HWLOC_COMPONENTS=-gl,-opencl,-pci
`

// copyLattice puts an MPI-IO program for four ranks in dir. It checks what it reads back.
func copyLattice(t *testing.T, dir string) {
	t.Helper()
	jobtest.Need(t, "mpirun.openmpi")
	write(t, filepath.Join(dir, "lattice"), read(t, jobtest.Compile(t, "mpicc.openmpi", "lattice_mpiio.c")), 0o755)
}

// squashing is a server that treats root as a stranger. The kernel asks for a directory's attributes whenever it
// checks permissions there, so refusing those keeps root out.
type squashing struct{ *fs.LoopbackNode }

func (squashing) WrapChild(_ context.Context, ops fs.InodeEmbedder) fs.InodeEmbedder {
	return &squashing{ops.(*fs.LoopbackNode)}
}

func (n squashing) Getattr(ctx context.Context, f fs.FileHandle, out *fuse.AttrOut) syscall.Errno {
	errno := n.LoopbackNode.Getattr(ctx, f, out)
	if caller, _ := fuse.FromContext(ctx); errno == 0 && caller.Uid == 0 && n.IsDir() && out.Mode&syscall.S_IXOTH == 0 {
		return syscall.EACCES
	}
	return errno
}

func (squashing) Statx(context.Context, fs.FileHandle, uint32, uint32, *fuse.StatxOut) syscall.Errno {
	return syscall.ENOSYS // so that the kernel asks Getattr
}

// squash shows the home's "out" at "scratch", through such a server.
func (h home) squash(t *testing.T) {
	t.Helper()
	out, scratch := filepath.Join(h.dir, "out"), filepath.Join(h.dir, "scratch")
	var st syscall.Stat_t
	must(t, os.Mkdir(scratch, 0o755), syscall.Stat(out, &st))
	root := &squashing{&fs.LoopbackNode{RootData: &fs.LoopbackRoot{Path: out, Dev: st.Dev}}}
	syscall.ForkLock.RLock() // go-fuse opens /dev/fuse without O_CLOEXEC
	server, err := fuse.NewServer(fs.NewNodeFS(root, &fs.Options{}), scratch,
		&fuse.MountOptions{DirectMountStrict: true, AllowOther: true, Options: []string{"default_permissions"}})
	syscall.ForkLock.RUnlock()
	must(t, err)
	go server.Serve()
	must(t, server.WaitMount())
	t.Cleanup(func() { jobtest.ForceUnmount(scratch) })
}

// succeed is shell for a script that must exit 0 and leave no mount. It returns all that the script printed.
func (h home) succeed(t *testing.T, setup, script string) string {
	t.Helper()
	r := h.shell(t, setup, script+"\n"+`if grep "$PWD.* fuse.lexfs " /proc/self/mounts; then exit 9; fi`)
	if r.Code != 0 {
		t.Fatalf("status %d:\n%s", r.Code, r.Stdout)
	}
	return r.Stdout + r.Stderr
}

func TestRootIsSquashed(t *testing.T) {
	t.Parallel()
	for modes, private := range map[string]bool{"755 755": false, "755 700": true, "700 755": true} {
		t.Run(modes, func(t *testing.T) {
			t.Parallel()
			h := newHome(t)
			h.squash(t)
			data := seed(t, h.dir, 5<<20)
			script := `set -- ` + modes + `
mkdir -m $1 scratch/me
mkdir -m $2 scratch/me/run
lexfs doctor scratch/me/run
(cd scratch/me/run && lexfs run . -- sh -c 'cp "$HOME/input" copy && lexfs sync . && grep -c "$PWD fuse.lexfs" /proc/self/mounts')
test "$(stat -c %a scratch/me scratch/me/run | xargs)" = "$*"
`
			if private {
				script += `
lexfs run scratch/me/run --namespace never -- touch ran || echo "run: status $?"
lexfs doctor scratch/me/run --namespace never || echo "doctor: status $?"
lexfs mount scratch/me/run scratch/me/run || echo "mount: status $?"
lexfs run scratch/me/run --namespace never --mountpoint local -- cmp input local/copy`
			}
			log := h.succeed(t, "", script)
			if strings.Contains(log, "mounted in a user namespace") != private || strings.Contains(log, "will mount in a user namespace") != private {
				t.Errorf("only a private directory needs a namespace, and doctor must say so:\n%s", log)
			}
			if private {
				mentions(t, log, "squashes root", "run: status 3", "doctor: status 3", "mount: status 3", "--mountpoint /tmp/")
			}
			holds(t, filepath.Join(h.dir, "out/me/run/copy"), data)
			jobtest.WantNames(t, filepath.Join(h.dir, "out/me/run"), "copy")
			jobtest.WantNames(t, h.dir, "input lexfs out scratch")
		})
	}
}

func TestOtherHelpers(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ script, flags string }{
		"a forbidden filesystem": {script: `echo "$0: mounting over filesystem type 0x19830326 is forbidden" >&2; exit 1`},
		"FUSE 2": {flags: "--namespace never", script: `case $1 in
-V) echo "fusermount version: 2.9.9"; exit ;;
-u) exec /bin/fusermount3 "$@" ;;
esac
case $3 in *nonempty*) ;; *) [ -z "$(ls -A "$1")" ] || { echo "mountpoint is not empty" >&2; exit 1; } ;; esac
exec /bin/fusermount3 "$1" -o "$(echo "$3" | sed s/nonempty,//)"`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newHome(t)
			data := seed(t, h.dir, 1<<20)
			write(t, filepath.Join(h.dir, "fusermount3"), []byte("#!/bin/sh\n"+c.script+"\n"), 0o755)
			mentions(t, h.succeed(t, "", "lexfs doctor out "+c.flags+"\nlexfs run out "+c.flags+" -- cp input out/copy"), "found it whole", "copy: wrote 1 MiB")
			holds(t, filepath.Join(h.dir, "out", "copy"), data)
			jobtest.WantNames(t, filepath.Join(h.dir, "out"), "copy")
		})
	}
}

func TestMPIWithoutAHelper(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	copyLattice(t, h.dir)
	log := h.succeed(t, hideHelper, openMPI+`
mpirun.openmpi -n 4 ./lattice direct
lexfs run out --local-nodes 2 --mpi --mpicc mpicc.openmpi -- sh -c 'exec mpirun.openmpi -n 2 ./lattice $LEXFS_DIR/0/f : -n 2 ./lattice $LEXFS_DIR/1/f'`)
	mentions(t, log, "mounted in a user namespace")
	if strings.Contains(log, "lexfs: warning") {
		t.Errorf("the ranks went past the mount or the interposer:\n%s", log)
	}
	holds(t, filepath.Join(h.dir, "out", "f"), read(t, filepath.Join(h.dir, "direct")))
}

func TestLifeInANamespace(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	write(t, filepath.Join(h.dir, "out", "roots"), []byte("a\n"), 0o666)
	mentions(t, h.succeed(t, hideHelper, `
lexfs run out -- sh -c 'echo b >>out/roots'
lexfs run out -- no-such-program || echo "absent: status $?"

mkfifo started go
lexfs run out -- sh -c 'echo >started; read _ <go; until ! stat -f out >/dev/null; do sleep 0.05; done; date >out/late || echo refused' &
read _ <started
lexfs status out
kill -KILL $(pgrep -P $! -f 'lexfs mount')
echo >go
wait $! || echo "killed: status $?"
lexfs clean out
while pgrep -f '^lexfs namespace' >/dev/null; do sleep 0.05; done`), "absent: status 127", "1 of 1 nodes up", "refused", "killed: status 1")
	holds(t, filepath.Join(h.dir, "out", "roots"), []byte("a\nb\n"))
	jobtest.WantNames(t, filepath.Join(h.dir, "out"), "roots")
}

func TestNeitherAHelperNorANamespace(t *testing.T) {
	t.Parallel()
	h := newHome(t)
	mentions(t, h.succeed(t, hideHelper+`; mount --bind /dev/null "$(command -v nsenter)"`, `
lexfs run out -- touch out/ran || echo "run: status $?"
lexfs doctor out || echo "doctor: status $?"
lexfs run out --fallback direct -- touch out/direct`), "add --fallback direct", "run: status 3", "doctor: status 3")
	jobtest.WantNames(t, filepath.Join(h.dir, "out"), "direct")
}

// testNoHelper takes fusermount3 from the cluster's nodes for good.
func testNoHelper(t *testing.T, c *cluster) {
	c.run(t, "sh", "-ec", `for pid in $(pgrep -x slurmd); do nsenter --mount --target $pid sh -ec "$0"; done`, hideHelper)
	b := c.prepare(t, "namespace")
	copyLattice(t, b.dir)
	b.submit(t, openMPI+`
mpirun.openmpi -n 4 ./lattice direct
lexfs doctor out
cd out
lexfs run . --mpi --mpicc mpicc.openmpi -- sh -ec 'mpirun.openmpi -n 4 ../lattice f
$0 sh -c "echo \$(hostname; stat -f -c %T .; readlink /proc/self/ns/user)" | sort | uniq -c >../tasks' $(command -v srun)`, "--ntasks-per-node=2")
	b.ends(t, "COMPLETED")
	mentions(t, b.log(), "will mount in a user namespace", "mounted on every node", "mounted in a user namespace")
	if strings.Contains(b.log(), "lexfs: warning") {
		t.Error("the ranks went past the mount or the interposer")
	}
	mentions(t, string(read(t, b.path("tasks"))), " 2 n1 fuse", " 2 n2 fuse") // each node's two tasks share a namespace
	holds(t, filepath.Join(b.out, "f"), read(t, b.path("direct")))
	jobtest.WantNames(t, b.out, "f")
}
