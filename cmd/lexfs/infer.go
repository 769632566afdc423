package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/internal/checkpoint/infer"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
)

func init() { commands = append(commands, newInfer) }

func newInfer() *cobra.Command {
	var (
		hints     infer.Hints
		rulesFile string
	)
	cmd := &cobra.Command{
		Use:   "infer DIR",
		Short: "Write the rule for existing per-rank files, or test one against them",
		Long: `Write the rule for the per-rank files under DIR, with the evidence as comments.

Names give the pattern. Sizes, Fortran record markers and .npy headers give the parts. Ghost sites that
equal a neighbour's sites give the grid, the halo and the orders; without them, smooth values do. Use
files from a run that has gone some way, on a grid that splits at least two dimensions.

Exit status: 0 the files settle the rule; 1 they leave something open, which the comments mark OPEN
beside the best guess, or with --rules they contradict the rule.`,
		Example: "  lexfs infer /scratch/run >rules.toml\n" +
			"  lexfs infer /scratch/run --global 256.256.128 --dtype f8\n" +
			"  lexfs infer /scratch/run --rules rules.toml",
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			var report infer.Report
			problem := "the files leave this open"
			if cmd.Flags().Changed("rules") {
				var r *rules.Rules
				if r, err = rules.Load(rulesFile); err == nil {
					report, err = infer.Verify(args[0], r)
				}
				problem = "the files contradict the rules"
			} else {
				report, err = infer.Infer(args[0], hints)
			}
			if err != nil {
				return err
			}
			if _, err := fmt.Fprint(cmd.OutOrStdout(), report.Text); err != nil {
				return exit.Errorf(exit.Unable, "%w", err)
			}
			switch more := len(report.Problems) - 1; {
			case more > 0:
				return exit.Errorf(exit.Data, "%s: %s (and %d more)", problem, report.Problems[0], more)
			case more == 0:
				return exit.Errorf(exit.Data, "%s: %s", problem, report.Problems[0])
			}
			return nil
		},
	}
	flags := cmd.Flags()
	flags.Var((*dimensions)(&hints.Global), "global", "the sites of the largest array in each dimension, without ghost sites")
	flags.Var((*dimensions)(&hints.Grid), "grid", "the ranks in each dimension")
	flags.StringVar(&hints.Dtype, "dtype", "", "the numpy `TYPE` of the largest array's numbers, such as f8 or '>f4'")
	flags.StringVar(&rulesFile, "rules", "", "test the rules in this `FILE` instead")
	for _, hint := range []string{"global", "grid", "dtype"} {
		cmd.MarkFlagsMutuallyExclusive("rules", hint)
	}
	return cmd
}
