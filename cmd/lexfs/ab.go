package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/bench"
	"github.com/lexfs/lexfs/internal/benchmark"
)

func init() { commands = append(commands, newAB) }

func newAB() *cobra.Command {
	var (
		f     benchFlags
		cfg   benchmark.ABConfig
		cache = "cold"
	)
	cmd := &cobra.Command{
		Use:   "ab BACKING [flags] -- CMD...",
		Short: "Run your own job directly and through lexfs, and compare bytes and time",
		Long: `Run your own job directly and through lexfs, and compare bytes and time.

Each run has a fresh directory under BACKING, which is CMD's working directory and $LEXFS_DIR.
--mpi and --rules apply only to the runs through lexfs. What CMD prints goes to standard error.

Exit status: 0 the outputs are identical, whichever side is faster; 1 they differ, or the job fails
through lexfs; 2 it fails directly or writes nothing; 3 lexfs cannot run here.`,
		Example: "  lexfs ab /scratch/run --mpi --input 'deck/*' -- srun ./simulate\n" +
			"  lexfs ab /scratch/run --rules rules.toml --ignore '*.log' --ignore 'out.dat:64+24' -- srun ./simulate\n" +
			"  lexfs ab /scratch/run --compare '*.h5:h5diff {a} {b}' -- srun ./simulate",
		Args: func(cmd *cobra.Command, args []string) error {
			switch dash := cmd.ArgsLenAtDash(); {
			case dash > 1:
				return fmt.Errorf("%q comes before --, where only BACKING belongs; quote the patterns of --input, --ignore and --compare", args[1])
			case dash < 1 || len(args) < 2:
				return errors.New("give a directory, then --, then the job's command")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, finish, err := f.begin(cmd, args[0])
			if err != nil {
				return err
			}
			defer finish()
			cfg.Config, cfg.Rules, cfg.Repeat = f.cluster, f.rules, f.repeat
			cfg.Command, cfg.Warm, cfg.Output = args[1:], cache == "warm", cmd.ErrOrStderr()
			result, err := bench.AB(ctx, cfg)
			if err != nil {
				return err
			}
			return f.show(cmd, result)
		},
	}
	f.add(cmd, "pairs of runs")
	flags := cmd.Flags()
	flags.StringArrayVar(&cfg.Inputs, "input", nil, "copy what matches this `GLOB` into each run's directory, untimed; may be repeated")
	flags.StringArrayVar(&cfg.Ignores, "ignore", nil, "leave `GLOB[:OFFSET+LEN]` out of the comparison; may be repeated")
	flags.BoolVar(&cfg.IgnoreGhosts, "ignore-ghosts", false, "report differences in the ghost sites of blocks, but do not fail for them")
	flags.StringArrayVar(&cfg.Compares, "compare", nil, "`GLOB:CMD`: files that match are the same if CMD exits 0, with {a} and {b} for their paths; may be repeated")
	flags.Var(oneOf(&cache, "cold", "warm"), "cache", "whether the inputs are in the page cache when a run starts")
	return cmd
}
