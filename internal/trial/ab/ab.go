// Package ab runs a user's job directly and through lexfs, and compares the bytes and the time. Pairs
// of runs alternate in order: direct, lexfs, lexfs, direct, and so on.
package ab

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/preload"
	"github.com/lexfs/lexfs/internal/trial/compare"
	"github.com/lexfs/lexfs/internal/trial/crew"
	"github.com/lexfs/lexfs/internal/trial/lattice"
	"github.com/lexfs/lexfs/internal/trial/stage"
)

// Config is the job and how to compare its runs.
type Config struct {
	stage.Config
	Command []string
	Rules   *rules.Rules // those that Plan.Flags gives the daemons
	Inputs  []string     // patterns
	Warm    bool         // leave the inputs in the page cache
	Ignores []compare.Ignore
	Repeat  int
	Output  io.Writer // for what the job prints
}

// trial is one comparison in progress.
type trial struct {
	Config
	stage      *stage.Stage
	nodes      *crew.Crew // a process on each node, to sync and evict there
	argv       []string
	inputs     []string
	interposer string
	links      string // with simulated nodes, the directory that has an entry for each

	reference compare.Reference
	runs      int
	result    *Result
}

// Run makes all the runs. Bytes that differ are a result, not an error.
func Run(ctx context.Context, cfg Config) (_ *Result, err error) {
	t := &trial{Config: cfg}
	if t.inputs, err = findInputs(cfg.Inputs); err != nil {
		return nil, err
	}
	if t.argv, err = anchor(cfg.Command, t.inputs); err != nil {
		return nil, err
	}
	if t.stage, err = stage.New(ctx, cfg.Config, 0); err != nil {
		return nil, err
	}
	if cfg.MPI {
		if t.interposer, err = preload.Build(ctx, cfg.MPICC); err != nil {
			return nil, err
		}
		if t.stage.Launcher != nil && preload.NodeLocal(t.interposer) {
			cfg.Plan.Log.Warn().Str("library", t.interposer).Msg(preload.NodeLocalWarning)
		}
	}
	if err := t.stage.Open("lexfs-ab-"); err != nil {
		return nil, err
	}
	t.result = newResult(t.stage.Setting(), cfg.Command)
	defer func() {
		if err != nil || t.result.Kept == "" {
			t.stage.Close()
		}
	}()
	if t.stage.Plan.LocalNodes > 0 {
		if t.links, err = os.MkdirTemp("", "lexfs-ab-"); err != nil {
			return nil, exit.Errorf(exit.Unable, "%w", err)
		}
		defer os.Remove(t.links)
		t.stage.Plan.Mountpoint = cmp.Or(cfg.Plan.Mountpoint, t.links)
	}
	if err := t.tryMounting(ctx); err != nil {
		return nil, err
	}
	each := []int64{int64(t.stage.Nodes)}
	if t.nodes, err = crew.Start(ctx, t.stage.Crew(lattice.Shape{Global: each, Grid: each, Element: 1})); err != nil {
		return nil, err
	}
	defer t.nodes.Close()
	return t.result, t.alternate(ctx)
}

// tryMounting finds out before the first run, which may be long, whether there can be a second.
func (t *trial) tryMounting(ctx context.Context) error {
	if t.Fallback {
		return nil
	}
	job, err := t.stage.Mount(ctx, "")
	if err == nil {
		_, err = job.Stop()
	}
	return err
}

func (t *trial) alternate(ctx context.Context) error {
	r := t.result
	pair := []*Side{&r.Direct, &r.Lexfs}
	for range t.Repeat {
		for _, side := range pair {
			if err := t.take(ctx, side, true); err != nil {
				return err
			}
		}
		slices.Reverse(pair)
	}
	// A job that writes the date can agree with itself for a while. Only a direct run that comes after
	// the others clears it.
	if r.judgeBytes(t.reference.Tree); len(r.Changed) > 0 && r.Order[len(r.Order)-1] != r.Direct.name {
		if err := t.take(ctx, &r.Direct, false); err != nil {
			return err
		}
		r.judgeBytes(t.reference.Tree)
	}
	r.judgeTimes()
	t.advise()
	return nil
}

// take makes one run and compares it with the first. The first, and the first of each side to differ, are kept.
func (t *trial) take(ctx context.Context, side *Side, timed bool) error {
	t.runs++
	if timed {
		t.Plan.Log.Info().Msgf("run %d of %d: %s", t.runs, 2*t.Repeat, side.name)
	} else {
		t.Plan.Log.Info().Msg("the outputs differ: one more direct run, to see whether the job differs from itself")
	}
	before, err := t.prepare(ctx)
	if err != nil {
		return err
	}
	taken, err := t.run(ctx, side == &t.result.Lexfs)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return fmt.Errorf("run %d (%s): %w", t.runs, side.name, err)
	}
	kept := t.stage.Path(0, fmt.Sprintf("%d-%s", t.runs, side.name))
	if err := os.Rename(t.stage.Path(0, runDir), kept); err != nil {
		return err
	}
	after, err := compare.List(kept)
	if err != nil {
		return err
	}
	if t.runs == 1 {
		err = t.adopt(before, after)
	} else {
		err = t.compare(ctx, side, after, taken.mounted)
	}
	if err == nil && timed {
		t.result.Order = append(t.result.Order, side.name)
		side.add(taken, t.result.Written)
	}
	return err
}

// adopt makes the first run the reference.
func (t *trial) adopt(before, after compare.Tree) error {
	t.reference = compare.Reference{Tree: after, Rules: t.Rules, Ignores: t.Ignores}
	wrote := false
	for name, now := range after.Files {
		if was := before.Files[name]; now.Mode().IsRegular() && (was == nil || was.Size() != now.Size() || !was.ModTime().Equal(now.ModTime())) {
			wrote = true
			t.result.Written += now.Size()
		}
	}
	if !wrote {
		return exit.Errorf(exit.Usage, "the job wrote no file in its directory, so there is nothing to compare: %s", t.where())
	}
	return nil
}

func (t *trial) compare(ctx context.Context, side *Side, tree compare.Tree, converted bool) error {
	outcome, err := t.reference.Compare(ctx, tree, converted)
	if err != nil {
		return err
	}
	if side == &t.result.Lexfs {
		t.result.Files, t.result.Compared = outcome.Files, outcome.Bytes
	}
	first := len(side.differences) == 0 && len(outcome.Differences) > 0
	side.differences = append(side.differences, outcome.Differences...)
	if first {
		t.result.Kept = t.stage.Path(0, "")
		return nil
	}
	return stage.Remove(tree.Dir)
}

func (t *trial) where() string {
	if t.links != "" {
		return "with --local-nodes, it must write under $LEXFS_DIR/0, $LEXFS_DIR/1 and so on"
	}
	return "it must write in its working directory, which is also $LEXFS_DIR"
}

// advise notes what could make the result say less than it seems to.
func (t *trial) advise() {
	r := t.result
	for _, ignore := range t.Ignores {
		matched := false
		for name := range t.reference.Files {
			block, isBlock := t.Rules.Match(name)
			matched = matched || ignore.Matches(name) || isBlock && ignore.Matches(block.File)
		}
		if !matched {
			r.note("--ignore " + ignore.Text + " matches no file of the first run.")
		}
	}
	if r.Files == 0 && r.Bytes == Identical {
		r.note("--ignore left no file to compare.")
	}
	if t.stage.Launcher != nil {
		r.note("Processor time covers all daemons, but only those processes of the job that are children of its command.")
	}
	if t.Repeat == 1 {
		r.note("One pair of runs has no spread to judge by: raise --repeat.")
	}
}
