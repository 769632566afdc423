// Package semantics checks docs/semantics.md against real daemons.
//
// The test process reaches each node through that node's mount, so to the job it is a different process
// on each. The tests do not run in parallel, because a fork for one would close the descriptors of another.
package semantics

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// extent is small, so that small files have several owners.
const extent = 64 << 10

var (
	gluster = flag.Bool("gluster", false, "give each node its own GlusterFS client")
	seeds   = flag.Uint64("seeds", 30, "how many histories to check against the model")
)

// roles are what the test binary can do as a child. Each prints "ready" when it has, and then waits to be killed.
var roles = map[string]func(fd int) error{
	"fcntl": func(fd int) error { return lockRange(fd, unix.F_SETLKW, unix.F_WRLCK, 0, 0) },
	"flock": func(fd int) error { return unix.Flock(fd, unix.LOCK_EX) },
	"empty": func(fd int) error { return unix.Ftruncate(fd, 0) },
	"write": func(fd int) error { _, err := unix.Write(fd, []byte("half")); return err },
}

func TestMain(m *testing.M) {
	role := roles[os.Getenv("SEMANTICS_ROLE")]
	if role == nil {
		os.Exit(m.Run())
	}
	fd, err := unix.Open(os.Args[1], unix.O_RDWR|unix.O_CREAT, 0o644)
	if err == nil {
		fmt.Println("open")
		err = role(fd)
	}
	if err != nil {
		fmt.Println("failed:", err)
		os.Exit(1)
	}
	fmt.Println("ready")
	for {
		_ = unix.Pause()
	}
}

// child starts a role, and returns once it has printed the given word.
func child(t *testing.T, role, path, until string) *jobtest.Process {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	cmd := exec.Command(self, path)
	cmd.Env = append(os.Environ(), "SEMANTICS_ROLE="+role)
	p := jobtest.Spawn(t, cmd)
	awaitWord(t, p, until)
	return p
}

func awaitWord(t *testing.T, p *jobtest.Process, word string) {
	t.Helper()
	jobtest.Eventually(t, "a child to be "+word, func() bool { return p.Exited() || strings.Contains(p.Stdout(), word) })
	if !strings.Contains(p.Stdout(), word) {
		t.Fatalf("the child printed %q", p.Stdout())
	}
}

func kill(p *jobtest.Process) {
	p.Signal(unix.SIGKILL)
	p.Wait()
}

func start(t *testing.T, nodes int, flags ...string) *jobtest.Job {
	t.Helper()
	o := jobtest.Options{Nodes: nodes, Flags: append([]string{"--extent", fmt.Sprint(extent)}, flags...)}
	if *gluster {
		o.Backing = jobtest.Gluster(t, nodes)
	}
	return jobtest.Start(t, o)
}

func rulesFile(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "rules.toml")
	must(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}

// shell runs a script with the nodes' mounts as $1, $2... and returns its output.
func shell(t *testing.T, script string, args ...string) string {
	t.Helper()
	cmd := exec.Command("bash", append([]string{"-euo", "pipefail", "-c", script, "script"}, args...)...)
	cmd.Dir, cmd.Env = t.TempDir(), jobtest.Env()
	r := jobtest.Spawn(t, cmd).Wait()
	if r.Code != 0 {
		t.Fatalf("the script exited with status %d:\n%s%s", r.Code, r.Stdout, r.Stderr)
	}
	return r.Stdout
}

var must = jobtest.Must

func refused(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got %v, want %v", what, err, want)
	}
}

func open(t *testing.T, path string, flags int) *os.File {
	t.Helper()
	f, err := os.OpenFile(path, flags, 0o644)
	must(t, err)
	t.Cleanup(func() { f.Close() })
	return f
}

func create(t *testing.T, path string) *os.File {
	t.Helper()
	return open(t, path, os.O_RDWR|os.O_CREATE)
}

func fd(f *os.File) int { return int(f.Fd()) }

func put(t *testing.T, f *os.File, off int64, p []byte) {
	t.Helper()
	_, err := f.WriteAt(p, off)
	must(t, err)
}

func stat(t *testing.T, f *os.File) (st unix.Stat_t) {
	t.Helper()
	must(t, unix.Fstat(fd(f), &st))
	return st
}

func same(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	t.Fatalf("%s has %d bytes, want %d; they differ from byte %d", what, len(got), len(want), at)
}

// holds checks everything that an open file has.
func holds(t *testing.T, f *os.File, want []byte) {
	t.Helper()
	got, err := io.ReadAll(io.NewSectionReader(f, 0, int64(len(want))+extent))
	must(t, err)
	same(t, f.Name(), got, want)
}

func fileHolds(t *testing.T, path string, want []byte) {
	t.Helper()
	got, err := os.ReadFile(path)
	must(t, err)
	same(t, path, got, want)
}

var noise = jobtest.Noise

// together runs n calls at once.
func together(t *testing.T, n int, do func(i int) error) {
	t.Helper()
	errs := make([]error, n)
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { errs[i] = do(i) })
	}
	all.Wait()
	must(t, errs...)
}
