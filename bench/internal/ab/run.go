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

	"github.com/lexfs/lexfs/bench/internal/compare"
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/benchmark/watch"
	"github.com/lexfs/lexfs/internal/command"
	"github.com/lexfs/lexfs/internal/counters"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/preload"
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
	logs     []watch.Log
	files    map[string]counters.Counters // what the daemons counted
}

// prepare makes the run's directory and returns what is in it.
func (c *comparison) prepare(ctx context.Context) (compare.Tree, error) {
	dir := c.cluster.Path(0, runDir)
	if err := os.Mkdir(dir, 0o777); err != nil {
		return compare.Tree{}, exit.Errorf(exit.Unable, "%w", err)
	}
	if err := copyInputs(ctx, c.inputs, dir, c.cluster.Path(0, "")); err != nil {
		return compare.Tree{}, exit.Errorf(exit.Unable, "copying the inputs: %w", err)
	}
	verb := ranks.Evict
	if c.Warm {
		verb = ranks.Warm
	}
	if _, err := c.onEveryNode(ctx, verb); err != nil {
		return compare.Tree{}, err
	}
	return compare.List(dir)
}

func (c *comparison) onEveryNode(ctx context.Context, verb ranks.Verb) (ranks.Span, error) {
	return c.nodes.Do(ctx, verb, ranks.Raw, func(node int) string { return c.cluster.Path(node, runDir) })
}

func (c *comparison) run(ctx context.Context, mount bool) (taken timing, err error) {
	if mount {
		taken, err = c.throughLexfs(ctx)
	} else {
		taken, err = c.directly(ctx)
	}
	if err != nil {
		return taken, errors.Join(err, c.clearLinks())
	}
	// Through lexfs this finds work only in passthrough files, but both sides pay for looking.
	span, err := c.onEveryNode(ctx, ranks.Sync)
	taken.sync += span.Wall
	taken.cpu += span.CPU
	return taken, errors.Join(err, c.clearLinks())
}

func (c *comparison) directly(ctx context.Context) (timing, error) {
	dir := c.cluster.Path(0, runDir)
	if c.links != "" {
		dir = c.links
		for node := range c.cluster.Nodes {
			if err := os.Symlink(c.cluster.Path(node, runDir), filepath.Join(dir, strconv.Itoa(node))); err != nil {
				return timing{}, err
			}
		}
	}
	taken, err := c.command(ctx, dir, command.New(dir, c.argv))
	if err != nil {
		err = exit.Errorf(exit.Usage, "the job failed without lexfs: %w. It runs in a fresh directory: bring in what it needs with --input", err)
	}
	return taken, err
}

func (c *comparison) throughLexfs(ctx context.Context) (timing, error) {
	began := time.Now()
	job, err := c.cluster.Mount(ctx, runDir)
	if err != nil && c.Fallback && exit.Code(err) == exit.Unable {
		c.Plan.Log.Warn().Msgf("running the job directly: %v", err)
		c.result.Fallback = err.Error()
		if err := c.clearLinks(); err != nil {
			return timing{}, err
		}
		return c.directly(ctx)
	} else if err != nil {
		return timing{}, err
	}
	starting := time.Since(began)

	cmd := job.Command(c.argv)
	if c.interposer != "" {
		cmd.Env = preload.Environ(cmd.Env, c.interposer)
	}
	taken, err := c.command(ctx, job.Dir, cmd)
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
	taken.files = used.Files
	if used.Written == 0 {
		c.result.note("Nothing was written through the lexfs daemons.")
	}
	if c.MPI && used.Views == 0 {
		c.result.note("No rank used the interposer.")
	}
	return taken, errors.Join(err, stopped)
}

// command runs the job in the same way on both sides.
func (c *comparison) command(ctx context.Context, dir string, cmd *exec.Cmd) (timing, error) {
	cmd.Dir, cmd.Env = dir, append(cmd.Env, "PWD="+dir)
	cmd.Stdout, cmd.Stderr = c.Output, c.Output
	// Only a file can give every run the same input.
	if info, err := os.Stdin.Stat(); err == nil && info.Mode().IsRegular() {
		if _, err := os.Stdin.Seek(0, io.SeekStart); err != nil {
			return timing{}, err
		}
		cmd.Stdin = os.Stdin
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	stop, err := c.nodes.Watch(ctx, func(node int) []string { return c.roots(dir, node) })
	if err != nil {
		return timing{}, err
	}
	taken, err := timeCommand(ctx, cmd)
	logs, stopped := stop()
	taken.logs = logs
	return taken, errors.Join(err, stopped)
}

// roots are where a node watches the job's files. One watcher serves all simulated nodes, so that it
// knows every directory that any of them makes.
func (c *comparison) roots(dir string, node int) (roots []string) {
	if c.links == "" {
		return []string{dir}
	}
	for i := 0; node == 0 && i < c.cluster.Nodes; i++ {
		roots = append(roots, filepath.Join(dir, strconv.Itoa(i)))
	}
	return roots
}

func timeCommand(ctx context.Context, cmd *exec.Cmd) (timing, error) {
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
func (c *comparison) clearLinks() error {
	if c.links == "" {
		return nil
	}
	entries, err := os.ReadDir(c.links)
	for _, entry := range entries {
		path := filepath.Join(c.links, entry.Name())
		if node, bad := strconv.Atoi(entry.Name()); bad == nil && node >= 0 && node < c.cluster.Nodes {
			err = errors.Join(err, os.Remove(path)) // never descends, in case it is still a mount
			continue
		}
		c.result.note(fmt.Sprintf("%q was not compared: %s.", entry.Name(), c.where()))
		err = errors.Join(err, cluster.Remove(path))
	}
	return err
}
