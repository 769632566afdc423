package mountctl

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/rs/zerolog"

	"github.com/lexfs/lexfs/internal/exit"
)

const (
	// abortGrace is for daemons to notice that the job will not start.
	abortGrace = 2 * time.Second

	// exitGrace is for daemons that have stored everything to clear up, through a stall of the backing.
	exitGrace = 2 * time.Minute
)

// A child is a daemon on this machine, or the launcher of them all.
type child struct {
	cmd    *exec.Cmd
	input  io.Closer // daemons leave when it is closed
	exited chan struct{}
}

func (j *Job) daemonArgs() []string {
	p := &j.plan
	args := []string{p.Binary, "mount", p.Backing, p.Mountpoint, "--job=" + p.Job, "--run=" + j.run,
		"--peer-timeout=" + p.PeerTimeout.String(), "--join-timeout=" + p.JoinTimeout.String()}
	if p.State != p.Backing {
		args = append(args, "--state="+p.State)
	}
	if p.Namespace != "" {
		args = append(args, "--namespace="+p.Namespace)
	}
	if p.FailFast {
		args = append(args, "--fail-fast")
	}
	if p.Nodes > 0 {
		args = append(args, "--nodes="+strconv.Itoa(p.Nodes))
	}
	return args
}

// launch starts the daemons. If one exits, it calls fail.
func (j *Job) launch(fail context.CancelCauseFunc) error {
	p := &j.plan
	if p.Stderr == nil {
		p.Stderr = os.Stderr
	} else if _, ok := p.Stderr.(*os.File); !ok {
		p.Stderr = zerolog.SyncWriter(p.Stderr)
	}
	if j.launcher != nil {
		return j.spawn("the launcher ("+j.launcher.Name+")", j.launcher.Command(append(j.daemonArgs(), p.Flags...)), fail)
	}
	listen := "127.0.0.1"
	if p.Nodes == 1 {
		listen = "@lexfs-" + j.run
	}
	for node := range p.Nodes {
		args := slices.Concat(j.daemonArgs(), []string{"--node=" + strconv.Itoa(node), "--listen=" + listen}, p.Flags)
		if err := j.spawn(fmt.Sprintf("the daemon of node %d", node), args, fail); err != nil {
			return err
		}
	}
	return nil
}

func (j *Job) spawn(name string, args []string, fail context.CancelCauseFunc) error {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Stdout, cmd.Stderr = j.plan.Stderr, j.plan.Stderr // the standard output is the command's alone
	cmd.WaitDelay = time.Second
	cmd.Env = slices.DeleteFunc(os.Environ(), func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains([]string{"LEXFS_NODE", "LEXFS_NODELIST", "LEXFS_NAMESPACE", "NOTIFY_SOCKET", "WATCHDOG_USEC"}, name)
	})
	if j.launcher != nil {
		// Daemons outlive Ctrl-C, but a launcher would answer it by killing them.
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	} else if j.plan.CPUs > 0 {
		cmd.Env = append(cmd.Env, "GOMAXPROCS="+strconv.Itoa(j.plan.CPUs))
	}
	stdin, input, err := os.Pipe()
	if err == nil {
		defer stdin.Close()
		j.undo = append(j.undo, func() { _ = input.Close() }) // abort may have closed it
		cmd.Stdin = stdin
		_, err = input.WriteString("\n")
	}
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return exit.Errorf(exit.Unable, "cannot start %s: %w", name, err)
	}
	c := &child{cmd, input, make(chan struct{})}
	j.children = append(j.children, c)
	go func() {
		_ = cmd.Wait() // the status is in ProcessState
		close(c.exited)
		code := exit.Unable
		if j.launcher == nil && cmd.ProcessState.ExitCode() == exit.Usage {
			code = exit.Usage
		}
		var delay time.Duration
		if j.launcher != nil && cmd.ProcessState.Success() {
			delay = j.plan.PeerTimeout // it may have left them in the background
		}
		time.AfterFunc(delay, func() {
			fail(exit.Errorf(code, "the job did not start: %s ended with %s; any messages of its own are above", name, cmd.ProcessState))
		})
	}()
	return nil
}

// watchChildren kills a local daemon that stops answering. Nothing else would free the processes that wait
// in its mount.
func (j *Job) watchChildren() {
	if j.launcher != nil {
		return
	}
	j.daemons.OnDead(func(node int) { j.children[node].signal(syscall.SIGKILL) })
}

func (c *child) signal(sig syscall.Signal) {
	select {
	case <-c.exited:
	default:
		if c.cmd.SysProcAttr != nil {
			_ = syscall.Kill(-c.cmd.Process.Pid, sig) // it may have just exited
		} else {
			_ = c.cmd.Process.Signal(sig) // likewise
		}
	}
}

// awaitChildren reports whether all have exited in time.
func (j *Job) awaitChildren(limit time.Duration) bool {
	timeout := time.After(limit)
	for _, c := range j.children {
		select {
		case <-c.exited:
		case <-timeout:
			return false
		}
	}
	return true
}

// endChildren waits for the children, and sends SIGTERM and then SIGKILL to those that stay.
func (j *Job) endChildren(limit time.Duration) {
	for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		if j.awaitChildren(limit) {
			return
		}
		for _, c := range j.children {
			c.signal(sig)
		}
		limit = j.plan.PeerTimeout
	}
	if !j.awaitChildren(limit) {
		j.plan.Log.Warn().Msg("a daemon outlives SIGKILL; it is probably waiting for the backing filesystem")
	}
}

// reap waits for the daemons of a job that has ended.
func (j *Job) reap(dead []int) {
	if j.launcher != nil && len(dead) > 0 {
		j.endChildren(j.plan.PeerTimeout) // it may wait for ever for the dead
		return
	}
	for _, node := range dead {
		j.children[node].signal(syscall.SIGKILL)
	}
	j.endChildren(exitGrace)
}

// abort ends a job that has not started.
func (j *Job) abort() {
	for _, c := range j.children {
		_ = c.input.Close() // it may have exited
	}
	j.endChildren(abortGrace)
	j.clearUp()
}
