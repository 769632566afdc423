// Package bench measures whether lexfs helps: with a built-in workload in [Run], and with the user's own
// job in [AB]. Both take internal types, so other programs run `lexfs bench --json` and `lexfs ab --json`.
package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/lexfs/lexfs/bench/internal/ab"
	"github.com/lexfs/lexfs/internal/benchmark"
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/exit"
)

type bench struct {
	benchmark.Config
	cluster *cluster.Cluster
	mpi     *toolchain
	links   string // see capLinks; empty without --backing-rate
	result  *results
}

// AB runs a job directly and through lexfs, and compares the bytes and the time.
func AB(ctx context.Context, cfg benchmark.ABConfig) (benchmark.Result, error) {
	return ab.Run(ctx, cfg)
}

// Run writes and reads a lattice in each way, and verifies every byte. A round takes one sample of every
// way, and every other round runs backwards, so that a machine whose speed drifts favours none.
// A way that fails is recorded in the result and does not stop the others.
func Run(ctx context.Context, cfg benchmark.Config) (benchmark.Result, error) {
	cl, err := cluster.New(ctx, cfg.Config, defaultNodes(cfg))
	if err != nil {
		return nil, err
	}
	if cl.Launcher != nil && cfg.BackingRate > 0 {
		return nil, exit.Errorf(exit.Usage, "--backing-rate is for simulated nodes: give --local-nodes")
	}
	for _, name := range cfg.Ways {
		if cl.Launcher != nil && benchmark.WayNamed(name).Apart {
			return nil, exit.Errorf(exit.Usage, "the way %s is for simulated nodes, and these are apart already", name)
		}
	}
	scales, err := planScales(cfg, cl.Nodes, cl.Launcher != nil)
	if err != nil {
		return nil, exit.Errorf(exit.Usage, "%w", err)
	}
	if err := cl.Open("lexfs-bench-"); err != nil {
		return nil, err
	}
	defer cl.Close()
	if err := fits(cl, scales[len(scales)-1]); err != nil {
		return nil, err
	}
	b := &bench{Config: cfg, cluster: cl, result: &results{Setting: cl.Setting(), BackingRate: cfg.BackingRate, Repeat: cfg.Repeat, Scales: scales, Notes: []string{}}}
	if cfg.BackingRate > 0 {
		var remove func()
		if b.links, remove, err = capLinks(cl, cfg.BackingRate); err != nil {
			return nil, err
		}
		defer remove()
	}
	b.mpi = newToolchain(ctx, cl, cfg.MPIExec)
	for _, scale := range scales {
		if err := b.measure(ctx, scale); err != nil {
			return nil, err
		}
	}
	return b.result, nil
}

func (b *bench) measure(ctx context.Context, scale *scaleResult) error {
	cl, err := b.cluster.Narrow(scale.Nodes)
	if err != nil {
		return err
	}
	if err := os.WriteFile(cl.Path(0, rulesName), []byte(scale.Rules()), 0o644); err != nil {
		return exit.Errorf(exit.Unable, "%w", err)
	}
	group, err := ranks.Start(ctx, cl.Ranks(scale.Shape))
	if err != nil {
		return err
	}
	defer group.Close()

	for _, w := range benchmark.Ways {
		if len(b.Ways) == 0 && w.Usual(cl.Launcher == nil) || slices.Contains(b.Ways, w.Name) {
			scale.Ways = append(scale.Ways, &wayResult{Name: w.Name})
		}
	}
	order := slices.Clone(scale.Ways)
	for round := 1; round <= b.Repeat; round++ {
		for i, outcome := range order {
			if outcome.Skipped != "" || outcome.Error != "" {
				continue
			}
			b.Plan.Log.Info().Msgf("%s, round %d of %d, way %d of %d: %s", page.Count(scale.Nodes, "node"), round, b.Repeat, i+1, len(order), outcome.Name)
			s := sample{bench: b, cluster: cl, scale: scale, way: benchmark.WayNamed(outcome.Name), outcome: outcome, plain: group}
			if err := b.record(ctx, &s, s.take(ctx)); err != nil {
				return err
			}
		}
		slices.Reverse(order)
	}
	return nil
}

// record files how a sample ended, and returns the errors that end the whole benchmark.
func (b *bench) record(ctx context.Context, s *sample, err error) error {
	name := s.way.Name
	unable, _ := errors.AsType[*unavailable](err)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err == nil:
		s.outcome.Verified = true
		s.scale.Order = append(s.scale.Order, name)
	case unable != nil && b.maySkip(unable):
		*s.outcome = wayResult{Name: name, Skipped: err.Error()}
		b.Plan.Log.Warn().Msgf("skipping %s: %v", name, err)
	case unable != nil, s.way.Library == benchmark.NoMPI && errors.Is(err, ranks.ErrBroken):
		return fmt.Errorf("%s: %w", name, err)
	default:
		*s.outcome = wayResult{Name: name, Error: err.Error()}
		b.Plan.Log.Error().Msgf("%s failed: %v", name, err)
	}
	return nil
}

// unavailable is the failure of a sample to begin.
type unavailable struct {
	error
	mount bool // it was lexfs that did not start, not MPI
}

func (u *unavailable) Unwrap() error { return u.error }

func (b *bench) maySkip(u *unavailable) bool {
	if u.mount {
		return b.Fallback && exit.Code(u) == exit.Unable
	}
	return len(b.Ways) == 0 && (!b.MPI || errors.Is(u, errNoLibrary))
}

func (b *bench) wants(pass string) bool { return len(b.Passes) == 0 || slices.Contains(b.Passes, pass) }

func (b *bench) note(text string) {
	if !slices.Contains(b.result.Notes, text) {
		b.result.Notes = append(b.result.Notes, text)
	}
}
