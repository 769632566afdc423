// Package command runs the user's command as a shell would, and passes signals on to it.
package command

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/rs/zerolog"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
)

// The statuses that shells give a command that did not start.
const (
	statusCannotRun = 126
	statusNotFound  = 127
)

// New prepares a command that has dir as its LEXFS_DIR, with or without a job.
func New(dir string, args []string, env ...string) *exec.Cmd {
	cmd := exec.Command(args[0], args[1:]...)
	if errors.Is(cmd.Err, exec.ErrDot) {
		cmd.Err = nil // the user's PATH says so, and a shell would obey
	}
	cmd.Env = slices.Concat(os.Environ(), env, []string{"LEXFS_DIR=" + dir})
	return cmd
}

// Run runs a command to its end and returns its status as a shell would. It calls before ahead of each
// signal that it sends. If stop is closed, it ends the command and all that the command has started, and
// the status is that of lost data.
func Run(cmd *exec.Cmd, log zerolog.Logger, before func(), stop <-chan struct{}) (int, error) {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, slices.Concat(StopSignals, WarningSignals)...)
	defer signal.Stop(signals)
	cmd, err := startLikeShell(cmd)
	if err != nil {
		err = cannotRun(err)
		return exit.Code(err), err
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	for {
		select {
		case sig := <-signals:
			before()
			forward(cmd.Process, sig, log)
		case <-stop:
			before()
			endTree(cmd.Process.Pid)
			return exit.Data, nil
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

// Exec becomes a command, which starts in dir. It returns only if it cannot.
func Exec(dir string, args []string) error {
	if err := os.Chdir(dir); err != nil {
		return exit.Errorf(statusCannotRun, "cannot run the command: %w", err)
	}
	program, err := exec.LookPath(args[0])
	if errors.Is(err, exec.ErrNotFound) && os.Getenv("SLURM_STEP_ID") != "" { // srun looks in the tasks' directory too
		if local, absent := exec.LookPath("./" + args[0]); absent == nil {
			program, err = local, nil
		}
	}
	if err == nil || errors.Is(err, exec.ErrDot) {
		if err = syscall.Exec(program, args, os.Environ()); errors.Is(err, syscall.ENOEXEC) {
			err = syscall.Exec("/bin/sh", append([]string{"sh", "--", program}, args[1:]...), os.Environ())
		}
	}
	return cannotRun(err)
}

func cannotRun(err error) error {
	status := statusCannotRun
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		status = statusNotFound
	}
	return exit.Errorf(status, "cannot run the command: %w", err)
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
func forward(process *os.Process, sig os.Signal, log zerolog.Logger) {
	name, _ := os.ReadFile("/proc/" + strconv.Itoa(process.Pid) + "/comm")
	switch {
	case sig == syscall.SIGINT && inForeground():
		// The terminal has sent it to the command too, and launchers take a second one as an order to kill.
	case strings.TrimSpace(string(name)) == "srun" && !slices.Contains(WarningSignals, sig):
		log.Warn().Str("signal", SignalName(sig)).
			Msg("not passing the signal on, since srun would kill its step; Slurm signals the ranks itself at a time limit, and so does `scancel --signal`")
	default:
		_ = process.Signal(sig) // it may have just ended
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

// DirectDir returns the LEXFS_DIR of a command that runs without a job. For simulated nodes that is a
// directory of links to the backing.
func DirectDir(backing string, localNodes int) (dir string, remove func(), err error) {
	if localNodes == 0 {
		return mounts.Resolve(mounts.ForNode(backing, 0)), func() {}, nil
	}
	if dir, err = os.MkdirTemp("", "lexfs-"); err != nil {
		return "", nil, exit.Errorf(exit.Unable, "%w", err)
	}
	remove = func() { _ = os.RemoveAll(dir) } // it follows no link
	for node := range localNodes {
		if err := os.Symlink(mounts.Resolve(mounts.ForNode(backing, node)), filepath.Join(dir, strconv.Itoa(node))); err != nil {
			remove()
			return "", nil, exit.Errorf(exit.Unable, "%w", err)
		}
	}
	return dir, remove, nil
}
