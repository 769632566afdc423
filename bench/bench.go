// Package bench writes and reads a lattice in each way, directly and through lexfs, and verifies every
// byte. A round takes one sample of every way, and every other round runs backwards, so that a machine
// whose speed drifts favours none.
package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/trial/crew"
	"github.com/lexfs/lexfs/internal/trial/lattice"
	"github.com/lexfs/lexfs/internal/trial/page"
	"github.com/lexfs/lexfs/internal/trial/stage"
)

// Config is what to measure.
type Config struct {
	stage.Config
	Shape        lattice.Shape // what Global and Grid leave out is chosen
	RanksPerNode int           // used only to choose the grid; 0 for the default
	Ways         []string      // none for all that this machine can run
	Passes       []string      // none for all
	Repeat       int
	Scan         bool   // also run the same block per rank on fewer nodes
	MPIExec      string // starts MPI ranks, if the usual command will not do
}

type bench struct {
	Config
	stage  *stage.Stage
	mpi    *toolchain
	result *Result
}

// Run takes all the samples. A way that fails is recorded in the result and does not stop the others.
func Run(ctx context.Context, cfg Config) (*Result, error) {
	st, err := stage.New(ctx, cfg.Config, defaultNodes(cfg))
	if err != nil {
		return nil, err
	}
	scales, err := cfg.scales(st.Nodes, st.Launcher != nil)
	if err != nil {
		return nil, exit.Errorf(exit.Usage, "%w", err)
	}
	if err := st.Open("lexfs-bench-"); err != nil {
		return nil, err
	}
	defer st.Close()
	if err := fits(st, scales[len(scales)-1]); err != nil {
		return nil, err
	}
	b := &bench{Config: cfg, stage: st, result: &Result{Setting: st.Setting(), Repeat: cfg.Repeat, Scales: scales, Notes: []string{}}}
	b.mpi = newToolchain(ctx, st, cfg.MPIExec)
	for _, scale := range scales {
		if err := b.measure(ctx, scale); err != nil {
			return nil, err
		}
	}
	return b.result, nil
}

func (b *bench) measure(ctx context.Context, scale *Scale) error {
	st, err := b.stage.Narrow(scale.Nodes)
	if err != nil {
		return err
	}
	if err := os.WriteFile(st.Path(0, rulesName), []byte(scale.Rules()), 0o644); err != nil {
		return exit.Errorf(exit.Unable, "%w", err)
	}
	ranks, err := crew.Start(ctx, st.Crew(scale.Shape))
	if err != nil {
		return err
	}
	defer ranks.Close()

	for _, w := range ways {
		if len(b.Ways) == 0 || slices.Contains(b.Ways, w.name) {
			scale.Ways = append(scale.Ways, &Outcome{Name: w.name})
		}
	}
	order := slices.Clone(scale.Ways)
	for round := 1; round <= b.Repeat; round++ {
		for i, outcome := range order {
			if outcome.Skipped != "" || outcome.Error != "" {
				continue
			}
			b.Plan.Log.Info().Msgf("%s, round %d of %d, way %d of %d: %s", page.Count(scale.Nodes, "node"), round, b.Repeat, i+1, len(order), outcome.Name)
			s := sample{bench: b, stage: st, scale: scale, way: wayNamed(outcome.Name), outcome: outcome, plain: ranks}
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
	name := s.way.name
	unable, _ := errors.AsType[*unavailable](err)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err == nil:
		s.outcome.Verified = true
		s.scale.Order = append(s.scale.Order, name)
	case unable != nil && b.maySkip(unable):
		*s.outcome = Outcome{Name: name, Skipped: err.Error()}
		b.Plan.Log.Warn().Msgf("skipping %s: %v", name, err)
	case unable != nil, s.way.library == noMPI && errors.Is(err, crew.ErrBroken):
		return fmt.Errorf("%s: %w", name, err)
	default:
		*s.outcome = Outcome{Name: name, Error: err.Error()}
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
