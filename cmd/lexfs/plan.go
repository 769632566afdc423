package main

import (
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/size"
	"github.com/lexfs/lexfs/layout"
)

func init() { commands = append(commands, newPlan) }

func newPlan() *cobra.Command {
	var (
		pattern layout.Pattern
		ranks   int64
		asJSON  bool
		extent  = size.Flag(4 << 20)
	)
	cmd := &cobra.Command{
		Use:   "plan --global D (--grid D | --ranks N) --element BYTES",
		Short: "Show what a pattern costs, written directly and through lexfs",
		Long: `Show what a pattern costs, written directly and through lexfs, and print a rule for it.

The first dimension is fastest. With --ranks, plan picks the grid with the least surface between
blocks. Where the array does not divide evenly, the figures are those of the largest block.`,
		Example: "  lexfs plan --global 32.32.256.1024 --grid 4.4.8.8 --element 576 --ranks-per-node 8\n" +
			"  lexfs plan --global 4096x4096 --ranks 72 --element 8",
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if pattern.Grid == nil {
				pattern.Grid, err = layout.BestGrid(pattern.Global, ranks)
			}
			var plan layout.Plan
			if err == nil {
				plan, err = pattern.Plan(int64(extent))
			}
			switch {
			case err != nil:
				return exit.Errorf(exit.Usage, "%w", err)
			case asJSON:
				return printJSON(cmd, struct {
					layout.Plan
					Rule string `json:"rule"`
				}{plan, ruleFor(pattern)})
			}
			return printPlan(cmd.OutOrStdout(), plan)
		},
	}
	flags := cmd.Flags()
	flags.Var((*dimensions)(&pattern.Global), "global", "sites in each dimension of the array")
	flags.Var((*dimensions)(&pattern.Grid), "grid", "ranks in each dimension")
	flags.Int64Var(&ranks, "ranks", 0, "choose the best grid for this many ranks")
	flags.Var((*size.Flag)(&pattern.Element), "element", "bytes in one site")
	flags.Int64Var(&pattern.RanksPerNode, "ranks-per-node", 1, "ranks on each node")
	flags.Var(&extent, "extent", "the daemons' unit of ownership and of flushing")
	flags.BoolVar(&asJSON, "json", false, "print one JSON object")
	cmd.MarkFlagsOneRequired("global")
	cmd.MarkFlagsOneRequired("element")
	cmd.MarkFlagsOneRequired("grid", "ranks")
	cmd.MarkFlagsMutuallyExclusive("grid", "ranks")
	return cmd
}

func printPlan(out io.Writer, p layout.Plan) error {
	count := func(n int64, thing string) string {
		if n != 1 {
			thing += "s"
		}
		return humanize.Comma(n) + " " + thing
	}
	share := func(bytes int64) string {
		return fmt.Sprintf("about %s (%.0f%%)", size.Format(bytes), 100*float64(bytes)/float64(p.FileBytes))
	}
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "array\t%s sites of %s, %s\n", dimensions(p.Global).join("x"), count(p.Element, "byte"), size.Format(p.FileBytes))
	fmt.Fprintf(w, "grid\t%s: %s on %s\n", dimensions(p.Grid).join("x"), count(p.Ranks, "rank"), count(p.Nodes, "node"))
	fmt.Fprintf(w, "largest block\t%s sites, %s\n", dimensions(p.Block).join("x"), size.Format(p.BlockBytes))
	fmt.Fprintf(w, "direct\teach rank writes %s of %s\n", count(p.RunsPerRank, "run"), count(p.RunBytes, "byte"))
	fmt.Fprintf(w, "two-phase\t%s to a row; each writes %s of %s\n", count(p.RowRanks, "rank"), count(p.ExtentsPerRank, "extent"), count(p.ExtentBytes, "byte"))
	fmt.Fprintf(w, "lexfs\tthe job makes %s of %s\n", count(p.Flushes, "write"), size.Format(p.FlushBytes))
	fmt.Fprintf(w, "full overlap\t%s of extent buffers on each node\n", size.Format(p.OverlapBytes))
	fmt.Fprintf(w, "network, striped\t%s\n", share(p.StripedBytes))
	fmt.Fprintf(w, "network, rows\t%s\n", share(p.RowsBytes))
	fmt.Fprintf(w, "Lustre striping\t%s of %s\n", count(p.StripeCount, "stripe"), size.Format(p.StripeBytes))
	fmt.Fprintf(w, "\n%s", ruleFor(p.Pattern))
	return w.Flush()
}

func ruleFor(p layout.Pattern) string {
	return fmt.Sprintf(`[[array]]
blocks     = "ckpt.{step}.{rank}"   # the names that your ranks open
file       = "ckpt.{step}.lat"
global     = [%s]
grid       = [%s]
element    = %d
order      = "fortran"              # the first dimension is fastest
rank_order = "fortran"              # "c" if the ranks come from MPI_Cart_create
`, dimensions(p.Global).join(", "), dimensions(p.Grid).join(", "), p.Element)
}
