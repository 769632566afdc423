// Package faults puts real daemons through every fault in docs/failures.md.
package faults

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// The test process never opens a file in a mount. Its children would inherit the descriptor for an instant,
// and hang in closing it if that daemon were stopped. It tells ranks, which are copies of itself, what to do.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "rank" {
		conn, err := net.Dial("unix", os.Args[2])
		if err != nil || rpc.Register(&Rank{make(chan os.Signal, 16)}) != nil {
			os.Exit(99)
		}
		rpc.ServeConn(conn)
		os.Exit(98)
	}
	os.Exit(m.Run())
}

type (
	Rank  struct{ signals chan os.Signal }
	Order struct {
		Op, Text string
		Fd, Arg  int
		Off, Len int64
	}
	Outcome struct {
		Errno syscall.Errno
		N     int
		Text  string
	}
)

// pattern is what a write with this seed puts at these offsets. No byte of it is zero.
func pattern(seed int, off, n int64) []byte {
	p := make([]byte, n)
	fill(p, seed, off)
	return p
}

//go:norace
func fill(p []byte, seed int, off int64) {
	for i := range p {
		p[i] = byte((uint64(off+int64(i))*2654435761+uint64(seed)*40503<<16)>>20) | 1
	}
}

func (r *Rank) Do(o Order, out *Outcome) (err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = r.do(o, out)
	}
	if errors.As(err, &out.Errno) {
		return nil
	}
	return err
}

func (r *Rank) do(o Order, out *Outcome) (err error) {
	switch o.Op {
	case "open":
		out.N, err = unix.Open(os.ExpandEnv(o.Text), o.Arg, 0o644)
	case "write":
		if out.N, err = unix.Pwrite(o.Fd, pattern(o.Arg, o.Off, o.Len), o.Off); err == nil && int64(out.N) != o.Len {
			return unix.EIO // the kernel reports a write that fails part of the way as a short one
		}
	case "append":
		_, err = unix.Write(o.Fd, []byte(o.Text))
	case "read":
		p := make([]byte, o.Len)
		if out.N, err = unix.Pread(o.Fd, p, o.Off); err == nil && int64(out.N) != o.Len {
			return unix.EIO
		} else if err == nil && !bytes.Equal(p, pattern(o.Arg, o.Off, o.Len)) {
			return errors.New("read the wrong bytes")
		}
	case "truncate":
		return unix.Ftruncate(o.Fd, o.Len)
	case "fsync":
		return unix.Fsync(o.Fd)
	case "close":
		return unix.Close(o.Fd)
	case "lock":
		return unix.FcntlFlock(uintptr(o.Fd), unix.F_SETLKW, &unix.Flock_t{Type: int16(o.Arg)})
	case "trap":
		signal.Notify(r.signals, unix.SIGTERM, unix.SIGUSR1, unix.SIGUSR2, unix.SIGINT, unix.SIGHUP)
	case "signal":
		out.N = int((<-r.signals).(syscall.Signal))
	case "self":
		out.N, out.Text = os.Getpid(), os.Getenv("LEXFS_DIR")
	case "exit":
		syscall.Exit(o.Arg)
	}
	return err
}

type rank struct {
	t   *testing.T
	rpc *rpc.Client
	pid int
	dir string // its LEXFS_DIR
}

// startRank starts a rank, after the words of a command that runs it, if any.
func startRank(t *testing.T, under ...string) (*rank, *jobtest.Process) {
	t.Helper()
	socket, err := net.ListenUnix("unix", &net.UnixAddr{Name: "@lexfs-rank-" + rand.Text()})
	must(t, err)
	defer socket.Close()
	self, err := os.Executable()
	must(t, err)
	args := append(under, self, "rank", socket.Addr().String())
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = jobtest.Env()
	p := jobtest.Spawn(t, cmd)
	var conn net.Conn
	jobtest.Eventually(t, "the rank", func() bool {
		if p.Exited() {
			t.Fatalf("the rank did not start: status %d", p.Wait().Code)
		}
		must(t, socket.SetDeadline(time.Now().Add(50*time.Millisecond)))
		conn, err = socket.Accept()
		return err == nil
	})
	r := &rank{t: t, rpc: rpc.NewClient(conn)}
	t.Cleanup(func() { r.rpc.Close() })
	out, err := r.do(Order{Op: "self"})
	must(t, err)
	r.pid, r.dir = out.N, out.Text
	return r, p
}

func newRank(t *testing.T) *rank {
	t.Helper()
	r, _ := startRank(t)
	return r
}

// runRank starts a rank as the command of lexfs run, on simulated nodes.
func runRank(t *testing.T, backing string, nodes int, flags ...string) (*rank, *jobtest.Process) {
	t.Helper()
	jobtest.NeedFUSE(t)
	mounts := t.TempDir()
	t.Cleanup(func() {
		for node := range nodes {
			jobtest.ForceUnmount(fmt.Sprint(mounts, "/", node))
		}
	})
	run := []string{jobtest.Binary(t), "run", backing, "--local-nodes", fmt.Sprint(nodes), "--mountpoint", mounts, "--memory=32M", "--extent=64K"}
	return startRank(t, append(append(run, flags...), "--")...)
}

func (r *rank) do(o Order) (Outcome, error) {
	out := new(Outcome)
	select {
	case call := <-r.rpc.Go("Rank.Do", o, out, nil).Done:
		if call.Error == nil && out.Errno != 0 {
			return *out, out.Errno
		}
		return *out, call.Error
	case <-time.After(3 * time.Minute):
		r.t.Errorf("the rank hangs in %+v", o)
		return Outcome{}, os.ErrDeadlineExceeded
	}
}

func (r *rank) try(o Order) error {
	_, err := r.do(o)
	return err
}

func (r *rank) exit(status int) { _ = r.try(Order{Op: "exit", Arg: status}) } // there is no answer

type file struct {
	*rank
	fd int
}

func (r *rank) tryOpen(name string, flags int) (file, error) {
	out, err := r.do(Order{Op: "open", Text: name, Arg: flags})
	return file{r, out.N}, err
}

func (r *rank) open(name string, flags ...int) file {
	r.t.Helper()
	mode := os.O_RDWR | os.O_CREATE
	for _, flag := range flags {
		mode |= flag
	}
	f, err := r.tryOpen(name, mode)
	must(r.t, err)
	return f
}

func (f file) write(seed int, off, n int64) error {
	return f.try(Order{Op: "write", Fd: f.fd, Arg: seed, Off: off, Len: n})
}

func (f file) read(seed int, off, n int64) error {
	return f.try(Order{Op: "read", Fd: f.fd, Arg: seed, Off: off, Len: n})
}
func (f file) append(text string) error { return f.try(Order{Op: "append", Fd: f.fd, Text: text}) }
func (f file) truncate(n int64) error   { return f.try(Order{Op: "truncate", Fd: f.fd, Len: n}) }
func (f file) sync() error              { return f.try(Order{Op: "fsync", Fd: f.fd}) }
func (f file) close() error             { return f.try(Order{Op: "close", Fd: f.fd}) }
func (f file) lock() error              { return f.try(Order{Op: "lock", Fd: f.fd, Arg: unix.F_WRLCK}) }
func (f file) unlock() error            { return f.try(Order{Op: "lock", Fd: f.fd, Arg: unix.F_UNLCK}) }

// store writes a whole file durably.
func (r *rank) store(name string, seed int, n int64) {
	r.t.Helper()
	f := r.open(name, os.O_TRUNC)
	must(r.t, f.write(seed, 0, n), f.sync(), f.close())
}

func later(do func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- do() }()
	return done
}

var must = jobtest.Must

func wantErr(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: %v, want %v", what, err, want)
	}
}

func wantBytes(t *testing.T, name string, seed int, n int64) {
	t.Helper()
	if got, err := os.ReadFile(name); err != nil || !bytes.Equal(got, pattern(seed, 0, n)) {
		t.Errorf("%s has %d bytes that are not the %d written (%v)", name, len(got), n, err)
	}
}

func wantExit(t *testing.T, r jobtest.Result, code int, words ...string) {
	t.Helper()
	if r.Code != code {
		t.Errorf("status %d, want %d:\n%s%s", r.Code, code, r.Stdout, r.Stderr)
	}
	for _, word := range words {
		if !strings.Contains(r.Stdout+r.Stderr, word) {
			t.Errorf("%q is not in:\n%s%s", word, r.Stdout, r.Stderr)
		}
	}
}

// suspects returns the files that lexfs check finds fault with.
func suspects(t *testing.T, dir string) map[string]string {
	t.Helper()
	r := jobtest.Lexfs(t, "check", "--json", dir)
	var result struct {
		Files []struct{ Path, Status string }
	}
	must(t, json.Unmarshal([]byte(r.Stdout), &result))
	found := map[string]string{}
	for _, f := range result.Files {
		if f.Status != "complete" && f.Status != "unverified" {
			found[filepath.Base(f.Path)] = f.Status
		}
	}
	wantExit(t, r, min(len(found), 1))
	return found
}

func wantSuspects(t *testing.T, dir string, want map[string]string) {
	t.Helper()
	if got := suspects(t, dir); !maps.Equal(got, want) {
		t.Errorf("check finds %v, want %v", got, want)
	}
}

var wantNames = jobtest.WantNames

// Files of this size have extents on every node, and end with part of one.
const (
	extent = 64 << 10
	span   = 9*extent + 1234
)

func options(nodes int, flags ...string) jobtest.Options {
	return jobtest.Options{Nodes: nodes, Flags: append([]string{"--extent=64K"}, flags...)}
}

// quickDeath is short enough to wait for, and too long for a busy machine to reach by itself.
const quickDeath = "--peer-timeout=3s"
