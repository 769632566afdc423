package lustre_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs"
	"github.com/lexfs/lexfs/internal/backing/lustre"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/internal/jobtest"
	"github.com/lexfs/lexfs/internal/locks"
	"github.com/lexfs/lexfs/internal/preload"
	"github.com/lexfs/lexfs/internal/previous"
	"github.com/lexfs/lexfs/internal/process"
)

// These tests serve mounts of the fake, and other processes use them.

type mounted struct {
	*fake
	t        *testing.T
	env      []string
	warnings string // the file that they are logged to
}

// serve mounts two nodes, which scripts know as $A and $B.
func serve(t *testing.T, s lustre.Striping) mounted {
	t.Helper()
	jobtest.NeedFUSE(t)
	m := mounted{fake: newFake(t), t: t, env: jobtest.Env(), warnings: t.TempDir() + "/log"}
	log := must(os.Create(m.warnings))
	t.Cleanup(func() { log.Close() })
	s.Nodes, s.Extent = 2, 4*mib
	for i, n := range m.startJob(t, s) {
		dir := t.TempDir()
		server := must(fusefs.Mount(fusefs.Config{Mountpoint: dir, Node: n.Node, Locks: locks.New(n.wire), Backing: n.backing,
			Blocks:    checkpoint.NewMount(checkpoint.MountConfig{Node: n.Node, Wire: n.wire, Backing: n.backing, Job: "job"}),
			Previous:  previous.New(previous.Config{Node: n.Node, Wire: n.wire, Backing: n.backing, Job: "job"}),
			Processes: process.NewTable(dir),
			Log:       zerolog.New(log).Level(zerolog.WarnLevel)}))
		t.Cleanup(func() { jobtest.ForceUnmount(dir); <-server.Done() })
		m.env = append(m.env, string(rune('A'+i))+"="+dir)
	}
	return m
}

func (m mounted) sh(script string) jobtest.Result {
	m.t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Env = m.env
	return jobtest.Spawn(m.t, cmd).Wait()
}

func (m mounted) prints(script, want string) {
	m.t.Helper()
	if r := m.sh(script); r.Code != 0 || r.Stdout != want {
		m.t.Fatalf("%s: status %d, printed %q, want %q\n%s", script, r.Code, r.Stdout, want, must(os.ReadFile(m.warnings)))
	}
}

func (m mounted) refuses(script, advice string) {
	m.t.Helper()
	before := len(must(os.ReadFile(m.warnings)))
	r := m.sh(script)
	if said := r.Stderr + string(must(os.ReadFile(m.warnings))[before:]); r.Code == 0 || !strings.Contains(said, advice) {
		m.t.Errorf("%s: status %d and %q, want a failure that names %q", script, r.Code, said, advice)
	}
}

func (m mounted) has(name, want string) {
	m.t.Helper()
	m.mu.Lock()
	defer m.mu.Unlock()
	if got := m.summary(name); got != want {
		m.t.Errorf("%s has the layout %s, want %s", name, got, want)
	}
}

const ownLayout = "0K:1x256K/ 256K:1x4096K/performance 4096K:2x4096K/capacity"

func TestLfsThroughTheMount(t *testing.T) {
	lfs := "LFS=" + jobtest.Compile(t, "cc", "testdata/lfs.c")
	m := serve(t, lustre.Striping{})
	m.env = append(m.env, lfs)

	m.prints("$LFS setstripe $A/plain 6 2048; echo x >$B/plain; $LFS getstripe $B/plain; cat $A/plain", "6x2048K\nx\n")
	m.has("plain", "0K:6x2048K/")
	m.prints("$LFS setstripe-E $A/pfl 2 1024; echo x >$B/pfl; $LFS getstripe $A/pfl", "2 components\n")
	m.has("pfl", "0K:1x1024K/ 1024K:2x1024K/")
	m.prints("$LFS header $A/plain; $LFS header $A/pfl", "6x2048K\n2x1024K\n")
	m.refuses("$LFS setstripe $A/plain 3 1024", "File exists")
	m.refuses("$LFS setstripe $A/odd 3 1", "Invalid argument")
	m.refuses("$LFS getstripe $A/missing", "No such file")

	// The other node has just read the directory's old layout.
	m.prints("echo x >$B/run/old; $LFS setstripe $A/run 5 1024; echo x >$B/run/new; $LFS getstripe $B/run", "5x1024K\n")
	m.has("run/old", ownLayout)
	m.has("run/new", "0K:5x1024K/")
	m.prints("$LFS setstripe $A/run 0 0; echo x >$B/run/again", "")
	m.has("run/again", ownLayout)

	m.refuses("$LFS setstripe-E $A/run/old 3 1024", "--stripe-count")
	m.prints("$LFS setstripe-E $A/pfl 2 1024; $LFS copy $A/plain $A/run/old", "")
	m.prints("$LFS unset $A/unset; cat $B/unset", "x")

	m = serve(t, lustre.Striping{Count: 4})
	m.env = append(m.env, lfs)
	m.refuses("$LFS setstripe $A/run 5 1024", "--stripe-count")
}

func TestRequestForTheFilesystemsDefaultIsNotDropped(t *testing.T) {
	lustre.TrustDefaultsFor(t, 0)
	f := newFake(t)
	f.plant(".", body(mib, 1, ""))
	for keep, refused := range map[bool]bool{false: true, true: false} {
		err := f.mount(t, 0, lustre.Striping{Nodes: 2, Keep: keep}).Lustre().SetByAttr(f.root+"/user/run", body(mib, 1, ""), 0)
		if errors.Is(err, unix.EOPNOTSUPP) != refused || (err != nil) != refused || refused && !strings.Contains(err.Error(), "--keep-striping") {
			t.Errorf("with --keep-striping %v: %v", keep, err)
		}
	}
}

func TestStripingHintsReachTheBacking(t *testing.T) {
	jobtest.Need(t, "mpicc.mpich", "mpirun.mpich")
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	library, program := must(preload.Build(t.Context(), "mpicc.mpich")), jobtest.Compile(t, "mpicc.mpich", "testdata/hints.c")
	m := serve(t, lustre.Striping{})
	hints := t.TempDir() + "/hints"
	if err := os.WriteFile(hints, []byte("# for Lustre\r\nstriping_factor\t7\r\nstriping_unit 2097152\r\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	m.env = append(m.env, "UCX_TLS=self,sm", "HINTS="+hints)
	mpirun := func(settings, arguments string) string {
		rank := " env LD_PRELOAD=" + library + " " + program
		return settings + " mpirun.mpich -n 1" + rank + " $A/" + arguments + " : -n 1" + rank + " $B/" + arguments
	}

	m.prints(mpirun("ROMIO_HINTS=$HINTS", "info striping_factor=5")+"; cat $A/info", "01")
	m.has("info", "0K:5x2048K/")
	m.prints(mpirun("MPICH_MPIIO_HINTS='*.h5:striping_factor=9,*/cray:cb_nodes=2:striping_factor=3:striping_unit=100000'", "cray"), "")
	m.has("cray", "0K:3x128K/")
	m.refuses(mpirun("", "info striping_factor=5"), "cannot open") // the program asks for MPI_MODE_EXCL

	m.mu.Lock()
	m.refuse = unix.EDQUOT
	m.mu.Unlock()
	m.refuses(mpirun("", "refused striping_factor=5"), "--stripe-count")
	m.prints("ls $A", "cray\ninfo\nrun\n")
}
