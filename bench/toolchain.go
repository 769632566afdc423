package bench

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/lexfs/lexfs/internal/benchmark"
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/preload"
)

// toolchain builds what the ways with MPI need, once and only if one of them runs.
type toolchain struct {
	cluster    *cluster.Cluster
	mpi        func() (*ranks.MPI, error)
	interposer func() ([]string, error)
}

func newToolchain(ctx context.Context, cl *cluster.Cluster, mpiexec string) *toolchain {
	return &toolchain{
		cluster: cl,
		mpi: sync.OnceValues(func() (*ranks.MPI, error) {
			mpicc, err := preload.Compiler(cl.MPICC)
			if err != nil {
				return nil, exit.Errorf(exit.Unable, "%w", err)
			}
			return ranks.BuildMPI(ctx, mpicc, mpiexec, cl.Path(0, ""))
		}),
		interposer: sync.OnceValues(func() ([]string, error) {
			library, err := preload.Build(ctx, cl.MPICC)
			return []string{"LD_PRELOAD=" + strings.TrimPrefix(os.Getenv("LD_PRELOAD")+":"+library, ":")}, err
		}),
	}
}

var errNoLibrary = errors.New("this MPI does not have that MPI-IO library")

const plainHints = "romio_cb_write disable\nromio_cb_read disable\nromio_ds_write disable\nromio_ds_read disable\n"

func (t *toolchain) start(ctx context.Context, cfg ranks.Config, way benchmark.Way) (*ranks.Group, error) {
	mpi, err := t.mpi()
	if err != nil {
		return nil, err
	}
	var env []string
	switch l := way.Library; {
	case l == benchmark.ROMIO && mpi.ROMIO == nil, l == benchmark.OMPIO && mpi.OMPIO == nil:
		err = exit.Errorf(exit.Unable, "%w", errNoLibrary)
	case l == benchmark.ROMIO:
		env = mpi.ROMIO
	case l == benchmark.OMPIO:
		env = mpi.OMPIO
	case l == benchmark.Interposed:
		env, err = t.interposer()
	case l == benchmark.RunByRun && mpi.ROMIO == nil:
		env = []string{"OMPI_MCA_fcoll=individual", "OMPI_MCA_fbtl_posix_write_datasieving=0", "OMPI_MCA_fbtl_posix_read_datasieving=0"}
	case l == benchmark.RunByRun:
		hints := t.cluster.Path(0, "plain.hints")
		env, err = append([]string{"ROMIO_HINTS=" + hints}, mpi.ROMIO...), os.WriteFile(hints, []byte(plainHints), 0o644)
	}
	if err != nil {
		return nil, err
	}
	if way.Apart {
		env = slices.Concat(env, mpi.Apart(cfg.Nodes))
	}
	return mpi.Start(ctx, cfg, env)
}
