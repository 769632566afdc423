package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/lexfs/lexfs/internal/benchmark"
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/pagecache"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
)

const rulesName = "rules.toml"

// sample is one way's turn in a round. Each pass has a directory and daemons of its own, which start
// and stop outside its timed steps.
type sample struct {
	*bench
	cluster *cluster.Cluster
	scale   *scaleResult
	way     benchmark.Way
	outcome *wayResult
	plain   *ranks.Group // ranks without MPI, which also verify and evict
	ranks   *ranks.Group // those that are timed

	dir string       // of the current pass, within the cluster
	job *cluster.Job // nil for a direct way
}

func (s *sample) take(ctx context.Context) (err error) {
	if s.ranks = s.plain; s.way.Library != benchmark.NoMPI {
		if s.ranks, err = s.mpi.start(ctx, s.cluster.Ranks(s.scale.Shape), s.way); err != nil {
			return &unavailable{error: err}
		}
		defer s.ranks.Close()
	}
	if s.wants(benchmark.PassHeld) {
		err = s.inFreshDir(func() error { return s.write(ctx, ranks.Write, &s.outcome.Held) })
	}
	if err != nil || !s.wants(benchmark.PassWrite) && !s.wants(benchmark.PassRead) {
		return err
	}
	return s.inFreshDir(func() error {
		if err := s.write(ctx, ranks.Store, &s.outcome.Write); err != nil || !s.wants(benchmark.PassRead) {
			return err
		}
		return s.read(ctx)
	})
}

func (s *sample) inFreshDir(pass func() error) error {
	dir, err := os.MkdirTemp(s.cluster.Path(0, ""), s.way.Name+"-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	s.dir = filepath.Base(dir)
	return pass()
}

// write times one write, and then verifies the backing file without lexfs.
func (s *sample) write(ctx context.Context, verb ranks.Verb, m *samples) error {
	err := s.mounted(ctx, func() error { return s.timed(ctx, ranks.Fill, verb, m) })
	if err != nil {
		return err
	}
	return s.onBacking(ctx, ranks.Evict, ranks.Verify)
}

func (s *sample) read(ctx context.Context) error {
	if err := s.onBacking(ctx, ranks.Evict); err != nil {
		return err
	}
	if s.links == "" && pagecache.Stays(s.backing(0)) {
		s.note("This filesystem keeps files in memory, so the cold reads are cold only for lexfs's own cache.")
	}
	return s.mounted(ctx, func() error {
		if err := s.timed(ctx, ranks.Clear, ranks.Read, &s.outcome.ColdRead); err != nil {
			return err
		}
		return s.timed(ctx, ranks.Clear, ranks.Read, &s.outcome.WarmRead)
	})
}

// mounted runs steps with fresh daemons, if this way has any.
func (s *sample) mounted(ctx context.Context, steps func() error) (err error) {
	if s.way.Kind != page.Lexfs {
		return steps()
	}
	flags := append(slices.Clip(s.way.Flags), "--rules="+s.cluster.Path(0, rulesName))
	if s.job, err = s.linked().Mount(ctx, s.dir, flags...); err != nil {
		return &unavailable{error: err, mount: true}
	}
	err = steps()
	used, stopped := s.job.Stop()
	if err == nil && stopped == nil && s.way.Library == benchmark.Interposed && used.Views == 0 {
		err = errors.New("no rank used the interposer: is --mpiexec of the same MPI as --mpicc?")
	}
	return errors.Join(err, stopped)
}

// timed has the ranks prepare their buffers, take one timed step and check the buffers.
func (s *sample) timed(ctx context.Context, prepare, verb ranks.Verb, m *samples) error {
	if _, err := s.ranks.Do(ctx, prepare, s.way.Method, s.path); err != nil {
		return err
	}
	before := s.job.Usage()
	span, err := s.ranks.Do(ctx, verb, s.way.Method, s.path)
	if err != nil {
		return err
	}
	if verb == ranks.Store && s.job != nil { // a checkpoint is not safe until it is published
		began := time.Now()
		if err := s.job.Sync(); err != nil {
			return err
		}
		span.Wall += time.Since(began)
	}
	after := s.job.Usage()
	if _, err := s.ranks.Do(ctx, ranks.Check, s.way.Method, s.path); err != nil {
		return fmt.Errorf("after a %s: %w", verb, err)
	}
	bytes := float64(s.scale.Bytes)
	m.Seconds.Add(span.Wall.Seconds())
	m.Rate.Add(bytes / 1e6 / span.Wall.Seconds())
	m.CPU.Add((span.CPU + after.CPU - before.CPU).Seconds() / (bytes / 1e9))
	return nil
}

func (s *sample) onBacking(ctx context.Context, verbs ...ranks.Verb) error {
	for _, verb := range verbs {
		if _, err := s.plain.Do(ctx, verb, ranks.Raw, s.backing); err != nil {
			return err
		}
	}
	return nil
}

func (s *sample) node(rank int) int { return s.cluster.Ranks(s.scale.Shape).Node(rank) }

func (s *sample) backing(rank int) string {
	return s.cluster.Path(s.node(rank), filepath.Join(s.dir, lattice.FileName))
}

// linked is the cluster as timed steps see it: through the capped links, if there are any.
func (s *sample) linked() *cluster.Cluster {
	if s.links == "" {
		return s.cluster
	}
	return s.cluster.Through(s.links)
}

// path is the name that a rank opens.
func (s *sample) path(rank int) string {
	if s.job == nil {
		return s.linked().Path(s.node(rank), filepath.Join(s.dir, lattice.FileName))
	}
	return filepath.Join(s.job.Mounts[s.node(rank)], s.way.Method.Name(rank))
}
