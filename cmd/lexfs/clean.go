package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/printable"
	"github.com/lexfs/lexfs/internal/size"
	"github.com/lexfs/lexfs/internal/state"
)

func init() { commands = append(commands, newClean) }

func newClean() *cobra.Command {
	var dryRun, asJSON bool
	var stateDir string
	cmd := &cobra.Command{
		Use:   "clean BACKING",
		Short: "Remove what dead jobs have left",
		Long: `Removes the state and the hidden partial files of your dead jobs, in and below BACKING. It never
touches a live job's, and it keeps the record of a damaged file for as long as that file exists.`,
		Args: arguments("BACKING"),
		RunE: func(cmd *cobra.Command, args []string) error {
			sweep, err := mounts.Clean(args[0], stateDir, dryRun, logger(cmd))
			if sweep.Removed == nil {
				return err
			}
			if err != nil {
				err = exit.Errorf(exit.Unable, "%w", err)
			}
			if asJSON {
				return errors.Join(err, printJSON(cmd, sweep))
			}
			_, printErr := fmt.Fprint(cmd.OutOrStdout(), describeSweep(sweep, dryRun))
			return errors.Join(err, printErr)
		},
	}
	env := pflag.NewFlagSet("clean", pflag.ContinueOnError)
	env.StringVar(&stateDir, "state", "", "the `DIR` that the jobs were given as --state")
	allowEnv(env)
	cmd.Flags().AddFlagSet(env)
	cmd.Flags().BoolVarP(&dryRun, "dry-run", "n", false, "say what would be removed, and remove nothing")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	return cmd
}

func describeSweep(s state.Sweep, dryRun bool) string {
	removed, freed := "removed", "freed"
	if dryRun {
		removed, freed = "would remove", "would free"
	}
	var b strings.Builder
	for _, name := range s.Removed {
		fmt.Fprintf(&b, "%s %s\n", removed, printable.Name(name))
	}
	for _, k := range s.Kept {
		fmt.Fprintf(&b, "kept %s: %s\n", printable.Name(k.Path), printable.Name(k.Reason))
	}
	switch {
	case s.Freed > 0:
		fmt.Fprintf(&b, "%s %s\n", freed, size.Format(s.Freed))
	case len(s.Removed) == 0:
		b.WriteString("nothing to remove\n")
	}
	return b.String()
}
