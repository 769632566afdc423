package ranks

import (
	"context"
	_ "embed"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/lexfs/lexfs/internal/exit"
)

//go:embed c/rank.c
var rankSource []byte

// MPI is an installed MPI, with the ranks' program built for it.
type MPI struct {
	// ROMIO and OMPIO are the environments that choose each MPI-IO library, or nil where there is none.
	ROMIO, OMPIO []string

	program string
	custom  string // the user's command to start ranks
	mpiexec string // empty if there is none
	openMPI bool
	hydra   bool
}

// BuildMPI compiles the ranks' program into dir. If not empty, mpiexec is the command that starts it.
func BuildMPI(ctx context.Context, compiler []string, mpiexec, dir string) (*MPI, error) {
	mpicc := compiler[0]
	m := &MPI{program: filepath.Join(dir, "rank"), custom: strings.TrimSpace(mpiexec), mpiexec: companion(mpicc, "mpiexec")}
	if err := os.WriteFile(m.program+".c", rankSource, 0o644); err != nil {
		return nil, err
	}
	args := slices.Concat(compiler[1:], []string{"-std=gnu99", "-O2", "-o", m.program, m.program + ".c"})
	if out, err := exec.CommandContext(ctx, mpicc, args...).CombinedOutput(); err != nil {
		return nil, exit.Errorf(exit.Unable, "%s cannot build an MPI program (%w)%s", mpicc, err, summarise(string(out)))
	}
	ask := func(program string, args ...string) string {
		out, _ := exec.CommandContext(ctx, program, args...).Output() // no answer is an answer
		return strings.ToLower(string(out))
	}
	banner := ask(m.mpiexec, "--version")
	m.openMPI = strings.Contains(banner, "open mpi") || strings.Contains(banner, "openrte")
	m.hydra = strings.Contains(banner, "hydra")
	if !m.openMPI {
		m.ROMIO = []string{} // MPICH and all that derive from it
		return m, nil
	}
	m.OMPIO = []string{"OMPI_MCA_io=ompio"}
	if found := regexp.MustCompile(`mca:io:(romio\d*):`).FindStringSubmatch(ask(companion(mpicc, "ompi_info"), "--parsable")); found != nil {
		m.ROMIO = []string{"OMPI_MCA_io=" + found[1]}
	}
	return m, nil
}

// Apart is the environment in which ranks on this machine talk over TCP on loopback, and OMPIO has an
// aggregator for each of that many nodes.
func (m *MPI) Apart(nodes int) []string {
	if m.openMPI {
		return []string{"OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,tcp", "OMPI_MCA_io_ompio_num_aggregators=" + strconv.Itoa(nodes)}
	}
	// MPICH's network module, be it UCX or libfabric, would find shared memory again by itself.
	return []string{"MPIR_CVAR_NOLOCAL=1", "UCX_TLS=self,tcp", "UCX_NET_DEVICES=lo", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo"}
}

// companion finds the program that belongs with a compiler: mpiexec.mpich for mpicc.mpich.
func companion(mpicc, name string) string {
	compiler, _ := exec.LookPath(mpicc)
	suffixed := name + filepath.Ext(compiler)
	for _, candidate := range []string{filepath.Join(filepath.Dir(compiler), suffixed), filepath.Join(filepath.Dir(compiler), name), name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	return ""
}

// Start runs ranks under MPI, with more variables in their environment.
func (m *MPI) Start(ctx context.Context, cfg Config, rankEnv []string) (*Group, error) {
	// MPI counts in 32 bits, and a two-phase share can be a line longer than a block.
	if s := cfg.Shape; max(slices.Max(s.Global), s.Element, s.BlockBytes(0)/s.Element+s.Global[0]) > math.MaxInt32 {
		return nil, exit.Errorf(exit.Unable, "a block has more sites than MPI can count")
	}
	launch, err := m.launcher(cfg)
	if err != nil {
		return nil, err
	}
	env := []string{"SLURM_OVERLAP=1"} // for an mpiexec that calls srun
	if cfg.Launcher == nil {
		env = []string{"OMPI_MCA_oob_tcp_if_include=lo", "OMPI_MCA_btl_tcp_if_include=lo"}
	}
	return start(ctx, cfg, env, func(contact string) []string {
		// env would take a program whose path has an equals sign for a variable.
		return slices.Concat(launch, []string{"env"}, rankEnv, []string{"nice", "-n", "0", m.program, contact, filepath.Join(cfg.Dir, "warm-up")})
	})
}

func (m *MPI) launcher(cfg Config) ([]string, error) {
	ranks, nodes, each := strconv.Itoa(cfg.Shape.Ranks()), strconv.Itoa(cfg.Nodes), strconv.Itoa(cfg.Shape.Ranks()/cfg.Nodes)
	switch local := cfg.Launcher == nil; {
	case m.custom != "":
		command := strings.NewReplacer("{ranks}", ranks, "{nodes}", nodes, "{ranks-per-node}", each).Replace(m.custom)
		return []string{"/bin/sh", "-c", fmt.Sprintf(`exec env %s "$@"`, command), "--mpiexec"}, nil
	case m.openMPI && local: // when oversubscribed, its waiting ranks yield the processor
		return []string{m.mpiexec, "-n", ranks, "--oversubscribe", "--bind-to", "none"}, nil
	case m.openMPI:
		return []string{m.mpiexec, "-n", ranks, "--oversubscribe", "--bind-to", "none", "--map-by", "ppr:" + each + ":node"}, nil
	case m.hydra && local:
		return []string{m.mpiexec, "-n", ranks, "-launcher", "fork", "-hosts", "127.0.0.1"}, nil
	case !local && !m.hydra && cfg.Launcher.Name == "Slurm":
		return []string{"srun", "--overlap", "--relative=0", "--nodes=" + nodes, "--ntasks=" + ranks, "--ntasks-per-node=" + each, "--distribution=block"}, nil
	case m.mpiexec == "":
		return nil, exit.Errorf(exit.Unable, "there is no mpiexec beside the compiler or on the PATH: give --mpiexec")
	case local:
		return []string{m.mpiexec, "-n", ranks}, nil
	}
	return []string{m.mpiexec, "-n", ranks, "-ppn", each}, nil
}
