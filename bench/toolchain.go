package bench

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/preload"
	"github.com/lexfs/lexfs/internal/trial/crew"
	"github.com/lexfs/lexfs/internal/trial/stage"
)

// toolchain builds what the ways with MPI need, once and only if one of them runs.
type toolchain struct {
	stage      *stage.Stage
	mpi        func() (*crew.MPI, error)
	interposer func() ([]string, error)
}

func newToolchain(ctx context.Context, st *stage.Stage, mpiexec string) *toolchain {
	return &toolchain{
		stage: st,
		mpi: sync.OnceValues(func() (*crew.MPI, error) {
			mpicc, err := preload.Compiler(st.MPICC)
			if err != nil {
				return nil, exit.Errorf(exit.Unable, "%w", err)
			}
			return crew.BuildMPI(ctx, mpicc, mpiexec, st.Path(0, ""))
		}),
		interposer: sync.OnceValues(func() ([]string, error) {
			library, err := preload.Build(ctx, st.MPICC)
			return []string{"LD_PRELOAD=" + strings.TrimPrefix(os.Getenv("LD_PRELOAD")+":"+library, ":")}, err
		}),
	}
}

var errNoLibrary = errors.New("this MPI does not have that MPI-IO library")

const plainHints = "romio_cb_write disable\nromio_cb_read disable\nromio_ds_write disable\nromio_ds_read disable\n"

func (t *toolchain) start(ctx context.Context, cfg crew.Config, l library) (*crew.Crew, error) {
	mpi, err := t.mpi()
	if err != nil {
		return nil, err
	}
	var env []string
	switch {
	case l == romio && mpi.ROMIO == nil, l == ompio && mpi.OMPIO == nil:
		err = exit.Errorf(exit.Unable, "%w", errNoLibrary)
	case l == romio:
		env = mpi.ROMIO
	case l == ompio:
		env = mpi.OMPIO
	case l == interposed:
		env, err = t.interposer()
	case l == runByRun && mpi.ROMIO == nil:
		env = []string{"OMPI_MCA_fcoll=individual", "OMPI_MCA_fbtl_posix_write_datasieving=0", "OMPI_MCA_fbtl_posix_read_datasieving=0"}
	case l == runByRun:
		hints := t.stage.Path(0, "plain.hints")
		env, err = append([]string{"ROMIO_HINTS=" + hints}, mpi.ROMIO...), os.WriteFile(hints, []byte(plainHints), 0o644)
	}
	if err != nil {
		return nil, err
	}
	return mpi.Start(ctx, cfg, env)
}
