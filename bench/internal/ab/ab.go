// Package ab runs a user's job directly and through lexfs, and compares the bytes and the time. Pairs
// of runs alternate in order: direct, lexfs, lexfs, direct, and so on.
package ab

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/lexfs/lexfs/bench/internal/compare"
	"github.com/lexfs/lexfs/internal/benchmark"
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/preload"
)

// comparison is one comparison in progress.
type comparison struct {
	benchmark.ABConfig
	cluster    *cluster.Cluster
	nodes      *ranks.Group // a process on each node, to sync and evict there
	argv       []string
	inputs     []string
	interposer string
	links      string // with simulated nodes, the directory that has an entry for each

	reference compare.Reference
	runs      int
	result    *Result
}

// Run makes all the runs. Bytes that differ are a result, not an error.
func Run(ctx context.Context, cfg benchmark.ABConfig) (_ *Result, err error) {
	c := &comparison{ABConfig: cfg}
	if c.reference, err = newReference(ctx, cfg); err != nil {
		return nil, err
	}
	if c.inputs, err = findInputs(cfg.Inputs); err != nil {
		return nil, err
	}
	if c.argv, err = anchor(cfg.Command, c.inputs); err != nil {
		return nil, err
	}
	if c.cluster, err = cluster.New(ctx, cfg.Config, 0); err != nil {
		return nil, err
	}
	if cfg.MPI {
		if c.interposer, err = preload.Build(ctx, cfg.MPICC); err != nil {
			return nil, err
		}
		if c.cluster.Launcher != nil && preload.NodeLocal(c.interposer) {
			cfg.Plan.Log.Warn().Str("library", c.interposer).Msg(preload.NodeLocalWarning)
		}
	}
	if err := c.cluster.Open("lexfs-ab-"); err != nil {
		return nil, err
	}
	c.result = newResult(c.cluster.Setting(), cfg.Command)
	defer func() {
		if err != nil || c.result.Kept == "" {
			c.cluster.Close()
		}
	}()
	if c.cluster.Plan.LocalNodes > 0 {
		if c.links, err = os.MkdirTemp("", "lexfs-ab-"); err != nil {
			return nil, exit.Errorf(exit.Unable, "%w", err)
		}
		defer os.Remove(c.links)
		c.cluster.Plan.Mountpoint = cmp.Or(cfg.Plan.Mountpoint, c.links)
	}
	if err := c.tryMounting(ctx); err != nil {
		return nil, err
	}
	each := []int64{int64(c.cluster.Nodes)}
	if c.nodes, err = ranks.Start(ctx, c.cluster.Ranks(lattice.Shape{Global: each, Grid: each, Element: 1})); err != nil {
		return nil, err
	}
	defer c.nodes.Close()
	return c.result, c.alternate(ctx)
}

// newReference reads the flags that say how to compare.
func newReference(ctx context.Context, cfg benchmark.ABConfig) (compare.Reference, error) {
	r := compare.Reference{Rules: cfg.Rules, IgnoreGhosts: cfg.IgnoreGhosts}
	for _, text := range cfg.Ignores {
		ignore, err := compare.ParseIgnore(text)
		if err != nil {
			return r, exit.Errorf(exit.Usage, "--ignore %s: %w", text, err)
		}
		r.Ignores = append(r.Ignores, ignore)
	}
	for _, text := range cfg.Compares {
		command, err := compare.ParseCommand(text)
		if err == nil {
			err = command.Check(ctx)
		}
		if err != nil {
			return r, exit.Errorf(exit.Usage, "--compare %s: %w", text, err)
		}
		r.Commands = append(r.Commands, command)
	}
	return r, nil
}

// tryMounting finds out before the first run, which may be long, whether there can be a second.
func (c *comparison) tryMounting(ctx context.Context) error {
	if c.Fallback {
		return nil
	}
	job, err := c.cluster.Mount(ctx, "")
	if err == nil {
		_, err = job.Stop()
	}
	return err
}

func (c *comparison) alternate(ctx context.Context) error {
	r := c.result
	pair := []*Side{&r.Direct, &r.Lexfs}
	for range c.Repeat {
		for _, side := range pair {
			if err := c.take(ctx, side, true); err != nil {
				return err
			}
		}
		slices.Reverse(pair)
	}
	// A job that writes the date can agree with itself for a while. Only a direct run that comes after
	// the others clears it.
	if r.judgeBytes(c.reference); len(r.Changed) > 0 && r.Order[len(r.Order)-1] != r.Direct.name {
		if err := c.take(ctx, &r.Direct, false); err != nil {
			return err
		}
		r.judgeBytes(c.reference)
	}
	r.judgeTimes()
	c.advise()
	return nil
}

// take makes one run and compares it with the first. The first, and the first of each side to differ, are kept.
func (c *comparison) take(ctx context.Context, side *Side, timed bool) error {
	c.runs++
	if timed {
		c.Plan.Log.Info().Msgf("run %d of %d: %s", c.runs, 2*c.Repeat, side.name)
	} else {
		c.Plan.Log.Info().Msg("the outputs differ: one more direct run, to see whether the job differs from itself")
	}
	before, err := c.prepare(ctx)
	if err != nil {
		return err
	}
	taken, err := c.run(ctx, side == &c.result.Lexfs)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return fmt.Errorf("run %d (%s): %w", c.runs, side.name, err)
	}
	kept := c.cluster.Path(0, fmt.Sprintf("%d-%s", c.runs, side.name))
	if err := os.Rename(c.cluster.Path(0, runDir), kept); err != nil {
		return err
	}
	after, err := compare.List(kept)
	if err != nil {
		return err
	}
	if c.runs == 1 {
		err = c.adopt(before, after)
	} else {
		err = c.compare(ctx, side, after, taken.mounted)
	}
	if err == nil && timed {
		c.result.Order = append(c.result.Order, side.name)
		side.add(taken, c.result.Written)
		c.timeFiles(side, taken)
	}
	return err
}

// adopt makes the first run the reference.
func (c *comparison) adopt(before, after compare.Tree) error {
	c.reference.Tree = after
	sizes := map[string]int64{}
	for name, now := range after.Files {
		if was := before.Files[name]; now.Mode().IsRegular() && (was == nil || was.Size() != now.Size() || !was.ModTime().Equal(now.ModTime())) {
			sizes[c.fileOf(name)] += now.Size()
			c.result.Written += now.Size()
		}
	}
	if c.result.chooseLarge(sizes); len(sizes) == 0 {
		return exit.Errorf(exit.Usage, "the job wrote no file in its directory, so there is nothing to compare: %s", c.where())
	}
	return nil
}

func (c *comparison) compare(ctx context.Context, side *Side, tree compare.Tree, converted bool) error {
	outcome, err := c.reference.Compare(ctx, tree, converted)
	if err != nil {
		return err
	}
	if side == &c.result.Lexfs {
		c.result.Files, c.result.Compared, c.result.Judged = outcome.Files, outcome.Bytes, outcome.Judged
	}
	fails := func(d compare.Difference) bool { return !d.Ghosts || !c.IgnoreGhosts }
	first := !slices.ContainsFunc(side.differences, fails) && slices.ContainsFunc(outcome.Differences, fails)
	side.differences = append(side.differences, outcome.Differences...)
	if first {
		c.result.Kept = c.cluster.Path(0, "")
		return nil
	}
	return cluster.Remove(tree.Dir)
}

func (c *comparison) where() string {
	if c.links != "" {
		return "with --local-nodes, it must write under $LEXFS_DIR/0, $LEXFS_DIR/1 and so on"
	}
	return "it must write in its working directory, which is also $LEXFS_DIR"
}

// advise notes what could make the result say less than it seems to.
func (c *comparison) advise() {
	r := c.result
	check := func(flag string, p compare.Pattern) {
		for name := range c.reference.Files {
			if c.reference.Covers(p, name) {
				return
			}
		}
		r.note(flag + " " + quote(p.Text) + " matches no file of the first run.")
	}
	for _, ignore := range c.reference.Ignores {
		check("--ignore", ignore.Pattern)
	}
	for _, command := range c.reference.Commands {
		check("--compare", command.Pattern)
	}
	if r.Files+r.Judged == 0 && r.Bytes == Identical {
		r.note("--ignore left no file to compare.")
	}
	if c.cluster.Launcher != nil {
		r.note("Processor time covers all daemons, but only those processes of the job that are children of its command.")
	}
	if c.Repeat == 1 {
		r.note("One pair of runs has no spread to judge by: raise --repeat.")
	}
}
