package mountctl

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/exit"
)

// The statuses that shells give a command that did not start.
const (
	statusCannotRun = 126
	statusNotFound  = 127
)

// alarmGrace bounds how long a signal is held back while the daemons record which files are open.
const alarmGrace = 2 * time.Second

// Command prepares a command to run in the job, with env added to this program's environment.
func (j *Job) Command(args []string, env ...string) *exec.Cmd {
	cmd := Direct(j.Dir, args, env...)
	j.throughStandIn(cmd)
	// An inherited directory would lie under the mount. Entered again by name, it lies in it.
	if j.workDir != "" && slices.ContainsFunc(j.Mounts, func(mount string) bool { return within(resolve(j.workDir), resolve(mount)) }) {
		cmd.Dir = j.workDir
	}
	return cmd
}

// Direct prepares a command that has dir as its LEXFS_DIR, with or without a job.
func Direct(dir string, args []string, env ...string) *exec.Cmd {
	cmd := exec.Command(args[0], args[1:]...)
	if errors.Is(cmd.Err, exec.ErrDot) {
		cmd.Err = nil // the user's PATH says so, and a shell would obey
	}
	cmd.Env = slices.Concat(os.Environ(), env, []string{"LEXFS_DIR=" + dir})
	return cmd
}

// Run runs a command to its end and returns its status as a shell would. A signal makes the daemons sync,
// and goes on to the command: many codes answer it with a checkpoint.
func (j *Job) Run(cmd *exec.Cmd) (status int, err error) {
	status, err = relay(cmd, j.plan.Log, func() {
		j.signalled = true
		raised := make(chan struct{})
		go func() {
			defer close(raised)
			askAll(j.wire, len(j.Mounts), methodSignal, none{}) // deaths show in the verdict
		}()
		select {
		case <-raised:
		case <-time.After(alarmGrace):
		}
	})
	j.succeeded = status == 0
	return status, err
}

// RunDirect is Run without a job.
func RunDirect(cmd *exec.Cmd, log zerolog.Logger) (status int, err error) {
	return relay(cmd, log, func() {})
}

func relay(cmd *exec.Cmd, log zerolog.Logger, before func()) (int, error) {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, slices.Concat(StopSignals, warningSignals)...)
	defer signal.Stop(signals)
	cmd, err := startLikeShell(cmd)
	if err != nil {
		status := statusCannotRun
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			status = statusNotFound
		}
		return status, exit.Errorf(status, "cannot run the command: %w", err)
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	for {
		select {
		case sig := <-signals:
			before()
			forward(cmd.Process, sig, log)
		case err := <-ended:
			if cmd.ProcessState == nil {
				return exit.Unable, fmt.Errorf("waiting for the command: %w", err)
			}
			if status := cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
				return 128 + int(status.Signal()), nil
			}
			return cmd.ProcessState.ExitCode(), nil
		}
	}
}

// startLikeShell gives a script that has no #! line to sh.
func startLikeShell(cmd *exec.Cmd) (*exec.Cmd, error) {
	err := cmd.Start()
	if !errors.Is(err, syscall.ENOEXEC) {
		return cmd, err
	}
	script := exec.Command("/bin/sh", append([]string{"--", cmd.Path}, cmd.Args[1:]...)...)
	script.Env, script.Dir, script.Stdin, script.Stdout, script.Stderr = cmd.Env, cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr
	return script, script.Start()
}

// forward signals the command alone, never its process group, in which a script's srun would be.
func forward(command *os.Process, sig os.Signal, log zerolog.Logger) {
	name, _ := os.ReadFile("/proc/" + strconv.Itoa(command.Pid) + "/comm")
	switch {
	case sig == syscall.SIGINT && inForeground():
		// The terminal has sent it to the command too, and launchers take a second one as an order to kill.
	case strings.TrimSpace(string(name)) == "srun" && !slices.Contains(warningSignals, sig):
		log.Warn().Str("signal", signalName(sig)).
			Msg("not passing the signal on, since srun would kill its step; Slurm signals the ranks itself at a time limit, and so does `scancel --signal`")
	default:
		_ = command.Signal(sig) // it may have just ended
	}
}

func inForeground() bool {
	terminal, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(terminal)
	group, err := unix.IoctlGetInt(terminal, unix.TIOCGPGRP)
	return err == nil && group == unix.Getpgrp()
}
