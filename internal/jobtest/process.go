package jobtest

import (
	"bytes"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// patience ends every wait for something that should happen at once. It catches hangs, not slowness.
const patience = 2 * time.Minute

// Result is what a finished process left. Code is 128 plus the signal for one that was killed.
type Result struct {
	Stdout, Stderr string
	Code           int
}

// Lexfs runs one lexfs command to its end.
func Lexfs(t testing.TB, args ...string) Result {
	t.Helper()
	return Spawn(t, Command(t, args...)).Wait()
}

// Command prepares a lexfs command for Spawn, in the environment that Env gives.
func Command(t testing.TB, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(Binary(t), args...)
	cmd.Env = Env()
	return cmd
}

// Env is this process's environment, less anything that would make lexfs join a surrounding job.
func Env() []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return slices.ContainsFunc([]string{"SLURM_", "PBS_", "PALS_", "FLUX_", "PMI_", "NOTIFY_SOCKET="},
			func(prefix string) bool { return strings.HasPrefix(entry, prefix) })
	})
	return append(env, "GORACE=atexit_sleep_ms=0") // the race detector's default is a second
}

// Process is a command running in a process group of its own, which is killed when the test ends.
type Process struct {
	t              testing.TB
	cmd            *exec.Cmd
	stdout, stderr buffer
	done           chan struct{}
}

// Spawn starts cmd and captures its output.
func Spawn(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, cmd: cmd, done: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = &p.stdout, &p.stderr
	cmd.WaitDelay = 5 * time.Second
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setpgid = true
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		defer close(p.done)
		_ = cmd.Wait() // the status is read from ProcessState
	}()
	t.Cleanup(func() {
		if !p.Exited() {
			_ = syscall.Kill(-p.Pid(), syscall.SIGKILL)
			<-p.done
		}
		if log := p.Stderr(); strings.Contains(log, "WARNING: DATA RACE") {
			t.Errorf("%s has a data race:\n%s", cmd, log)
		} else if t.Failed() && log != "" {
			t.Logf("%s logged:\n%s", cmd, log)
		}
	})
	return p
}

// Pid is the id of the process and of its group.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Stdout returns the output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns the log so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// Signal signals the process alone.
func (p *Process) Signal(sig syscall.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(sig); err != nil {
		p.t.Errorf("signalling %s: %v", p.cmd, err)
	}
}

// Exited reports whether Wait would return at once.
func (p *Process) Exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait waits for the process to end. One that hangs fails the test and is made to dump its stacks.
func (p *Process) Wait() Result {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(patience):
		p.t.Errorf("%s hangs", p.cmd)
		_ = syscall.Kill(-p.Pid(), syscall.SIGQUIT)
		kill := time.AfterFunc(5*time.Second, func() { _ = syscall.Kill(-p.Pid(), syscall.SIGKILL) })
		<-p.done
		kill.Stop()
	}
	code := p.cmd.ProcessState.ExitCode()
	if status, ok := p.cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		code = 128 + int(status.Signal())
	}
	return Result{Stdout: p.Stdout(), Stderr: p.Stderr(), Code: code}
}

// Eventually waits until ok holds, and fails the test if it never does.
func Eventually(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !ok(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

type buffer struct {
	mu sync.Mutex
	b  bytes.Buffer
}

func (b *buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.b.Write(p)
}

func (b *buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.b.String()
}
