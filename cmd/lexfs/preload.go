package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/internal/preload"
)

func init() { commands = append(commands, newPreload) }

func newPreload() *cobra.Command {
	var mpicc string
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "preload",
		Short: "Build the MPI-IO interposer and print its path",
		Long: `Builds the MPI-IO interposer for one MPI, unless it is cached, and prints only its path.
With that path in LD_PRELOAD on every rank, MPI-IO on a lexfs mount moves large packed buffers.
"lexfs run --mpi" does both steps. The cache is $XDG_CACHE_HOME/lexfs, or ~/.cache/lexfs.`,
		Example: "  LD_PRELOAD=$(lexfs preload) srun ./simulate",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			path, err := preload.Build(cmd.Context(), mpicc)
			if err != nil {
				return err
			}
			if preload.NodeLocal(path) {
				log := logger(cmd)
				log.Warn().Str("path", path).Msg(preload.NodeLocalWarning)
			}
			if asJSON {
				return printJSON(cmd, map[string]string{"path": path})
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), path)
			return err
		},
	}
	cmd.Flags().StringVar(&mpicc, "mpicc", "", "the MPI's C compiler (default $MPICC, then mpicc, then cc)")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the result as JSON")
	return cmd
}
