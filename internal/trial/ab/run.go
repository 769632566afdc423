package ab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/preload"
	"github.com/lexfs/lexfs/internal/trial/compare"
	"github.com/lexfs/lexfs/internal/trial/crew"
	"github.com/lexfs/lexfs/internal/trial/stage"
	"github.com/lexfs/lexfs/mountctl"
)

// Every run has a new directory of this one name, so that a job which records its path agrees with itself.
const runDir = "run"

// timing is what one run took.
type timing struct {
	job      time.Duration // until the command exits
	sync     time.Duration // from then until its files are durable
	mounting time.Duration // starting and stopping the daemons
	cpu      time.Duration
	mounted  bool
}

// prepare makes the run's directory and returns what is in it.
func (t *trial) prepare(ctx context.Context) (compare.Tree, error) {
	dir := t.stage.Path(0, runDir)
	if err := os.Mkdir(dir, 0o777); err != nil {
		return compare.Tree{}, exit.Errorf(exit.Unable, "%w", err)
	}
	if err := copyInputs(ctx, t.inputs, dir, t.stage.Path(0, "")); err != nil {
		return compare.Tree{}, exit.Errorf(exit.Unable, "copying the inputs: %w", err)
	}
	verb := crew.Evict
	if t.Warm {
		verb = crew.Warm
	}
	if _, err := t.onEveryNode(ctx, verb); err != nil {
		return compare.Tree{}, err
	}
	return compare.List(dir)
}

func (t *trial) onEveryNode(ctx context.Context, verb crew.Verb) (crew.Span, error) {
	return t.nodes.Do(ctx, verb, crew.Raw, func(node int) string { return t.stage.Path(node, runDir) })
}

func (t *trial) run(ctx context.Context, mount bool) (taken timing, err error) {
	if mount {
		taken, err = t.throughLexfs(ctx)
	} else {
		taken, err = t.directly(ctx)
	}
	if err != nil {
		return taken, errors.Join(err, t.clearLinks())
	}
	// Through lexfs this finds work only in passthrough files, but both sides pay for looking.
	span, err := t.onEveryNode(ctx, crew.Sync)
	taken.sync += span.Wall
	taken.cpu += span.CPU
	return taken, errors.Join(err, t.clearLinks())
}

func (t *trial) directly(ctx context.Context) (timing, error) {
	dir := t.stage.Path(0, runDir)
	if t.links != "" {
		dir = t.links
		for node := range t.stage.Nodes {
			if err := os.Symlink(t.stage.Path(node, runDir), filepath.Join(dir, strconv.Itoa(node))); err != nil {
				return timing{}, err
			}
		}
	}
	taken, err := t.command(ctx, dir, mountctl.Direct(dir, t.argv))
	if err != nil {
		err = exit.Errorf(exit.Usage, "the job failed without lexfs: %w. It runs in a fresh directory: bring in what it needs with --input", err)
	}
	return taken, err
}

func (t *trial) throughLexfs(ctx context.Context) (timing, error) {
	began := time.Now()
	job, err := t.stage.Mount(ctx, runDir)
	if err != nil && t.Fallback && exit.Code(err) == exit.Unable {
		t.Plan.Log.Warn().Msgf("running the job directly: %v", err)
		t.result.Fallback = err.Error()
		if err := t.clearLinks(); err != nil {
			return timing{}, err
		}
		return t.directly(ctx)
	} else if err != nil {
		return timing{}, err
	}
	starting := time.Since(began)

	cmd := job.Command(t.argv)
	if t.interposer != "" {
		cmd.Env = preload.Environ(cmd.Env, t.interposer)
	}
	taken, err := t.command(ctx, job.Dir, cmd)
	began = time.Now()
	if err != nil {
		err = fmt.Errorf("the job failed through lexfs, after it had succeeded directly: %w", err)
	} else {
		err = job.Sync()
	}
	taken.sync = time.Since(began)
	used, stopped := job.Stop()
	taken.mounting, taken.mounted = starting+time.Since(began)-taken.sync, true
	taken.cpu += used.CPU
	if used.Written == 0 {
		t.result.note("Nothing was written through the lexfs daemons.")
	}
	if t.MPI && used.Views == 0 {
		t.result.note("No rank used the interposer.")
	}
	return taken, errors.Join(err, stopped)
}

// command runs the job in the same way on both sides.
func (t *trial) command(ctx context.Context, dir string, cmd *exec.Cmd) (timing, error) {
	cmd.Dir, cmd.Env = dir, append(cmd.Env, "PWD="+dir)
	cmd.Stdout, cmd.Stderr = t.Output, t.Output
	// Only a file can give every run the same input.
	if info, err := os.Stdin.Stat(); err == nil && info.Mode().IsRegular() {
		if _, err := os.Stdin.Seek(0, io.SeekStart); err != nil {
			return timing{}, err
		}
		cmd.Stdin = os.Stdin
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	began := time.Now()
	if err := cmd.Start(); err != nil {
		return timing{}, err
	}
	running, ended := context.WithCancel(context.Background())
	defer ended()
	defer context.AfterFunc(ctx, func() { terminate(running, cmd.Process.Pid) })()
	if err := cmd.Wait(); err != nil {
		return timing{}, err
	}
	return timing{job: time.Since(began), cpu: cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()}, nil
}

// terminate asks a process group to end, and then insists.
func terminate(running context.Context, group int) {
	_ = syscall.Kill(-group, syscall.SIGTERM) // it may have just ended
	select {
	case <-running.Done():
	case <-time.After(10 * time.Second):
		_ = syscall.Kill(-group, syscall.SIGKILL) // likewise
	}
}

// clearLinks empties the simulated nodes' directory. What the job left beside their entries is on no node.
func (t *trial) clearLinks() error {
	if t.links == "" {
		return nil
	}
	entries, err := os.ReadDir(t.links)
	for _, entry := range entries {
		path := filepath.Join(t.links, entry.Name())
		if node, bad := strconv.Atoi(entry.Name()); bad == nil && node >= 0 && node < t.stage.Nodes {
			err = errors.Join(err, os.Remove(path)) // never descends, in case it is still a mount
			continue
		}
		t.result.note(fmt.Sprintf("%q was not compared: %s.", entry.Name(), t.where()))
		err = errors.Join(err, stage.Remove(path))
	}
	return err
}
