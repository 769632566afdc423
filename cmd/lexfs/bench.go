package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/bench"
	"github.com/lexfs/lexfs/internal/benchmark"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/size"
)

func init() { commands = append(commands, newBench, newBenchRank) }

func newBench() *cobra.Command {
	var f benchFlags
	cfg := benchmark.Config{}
	cfg.Shape.Element = 576
	cmd := &cobra.Command{
		Use:   "bench DIR",
		Short: "Write and read a lattice in each way, and compare their speeds",
		Long: `Write and read a lattice in each way, verify every byte, and compare their speeds.

In an allocation the ranks and daemons run on all its nodes. Elsewhere the nodes are simulated on this
machine, four unless --local-nodes says otherwise, and {node} in DIR stands for each one's index.
Ways that need MPI are skipped where there is none, unless --mpi or --ways asks for them.

` + benchmark.DescribeWays(),
		Example: "  lexfs bench /scratch/run --scan --report bench.html\n" +
			"  lexfs bench /scratch/run --global 32.16.16.64 --grid 4.2.1.1 --ways raw,romio,blocks --repeat 5",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			ctx, finish, err := f.begin(cmd, args[0])
			if err != nil {
				return err
			}
			defer finish()
			if f.rules != nil {
				f.cluster.Plan.Log.Warn().Msg("--rules has no effect: bench writes the rule for its own lattice")
			}
			cfg.Config, cfg.Repeat = f.cluster, f.repeat
			result, err := bench.Run(ctx, cfg)
			if err != nil {
				return err
			}
			return f.show(cmd, result)
		},
	}
	f.add(cmd, "samples of each way")
	flags := cmd.Flags()
	flags.Var((*dimensions)(&cfg.Shape.Global), "global", "sites in each dimension, the first fastest (default 8.8.16.64 for each rank)")
	flags.Var((*dimensions)(&cfg.Shape.Grid), "grid", "ranks in each dimension (default: chosen for the number of ranks)")
	flags.Var((*size.Flag)(&cfg.Shape.Element), "element", "bytes in one site")
	flags.Var((*count)(&cfg.RanksPerNode), "ranks-per-node", "ranks on each node (default 8, or 2 on simulated nodes)")
	flags.Var(someOf(&cfg.Ways, benchmark.WayNames()...), "ways", "the ways to run, separated by commas (default all)")
	flags.Var(someOf(&cfg.Passes, benchmark.Passes()...), "measure", "any of write (until durable), held (no fsync) and read (default all)")
	flags.Var((*byteRate)(&cfg.BackingRate), "backing-rate", "on simulated nodes, cap what each moves to and from the backing, as in 100MB/s")
	flags.BoolVar(&cfg.Scan, "scan", false, "run the same block per rank on more and more of the nodes")
	flags.StringVar(&cfg.MPIExec, "mpiexec", "", "the `command` that starts MPI ranks; {ranks}, {nodes} and {ranks-per-node} are filled in")
	return cmd
}

// byteRate is a flag that takes a size, with or without "/s".
type byteRate int64

func (r *byteRate) String() string { return (*size.Flag)(r).String() }
func (*byteRate) Type() string     { return "RATE" }

func (r *byteRate) Set(text string) error {
	n, err := size.Parse(strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "/s"))
	if err != nil || n < 1e6 {
		return errors.New("write a rate of 1MB/s or more, with its unit")
	}
	*r = byteRate(n)
	return nil
}

func newBenchRank() *cobra.Command {
	return &cobra.Command{
		Use:    ranks.Subcommand + " CONTACT RANK",
		Short:  "One of the processes that bench and ab start",
		Hidden: true,
		Args:   cobra.ExactArgs(2),
		RunE:   func(_ *cobra.Command, args []string) error { return ranks.Serve(args[0], args[1]) },
	}
}
