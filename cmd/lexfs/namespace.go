package main

import (
	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/internal/command"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/namespace"
)

func init() { commands = append(commands, newNamespace) }

func newNamespace() *cobra.Command {
	return &cobra.Command{
		Use:                namespace.Command + " (hold | enter RUN DIR CMD...)",
		Short:              "Keep or enter the user namespace of a lexfs run",
		Hidden:             true,
		DisableFlagParsing: true,
		RunE: func(_ *cobra.Command, args []string) error {
			switch {
			case len(args) == 1 && args[0] == "hold":
				return namespace.Hold()
			case len(args) > 3 && args[0] == "enter":
				if err := namespace.Enter(args[1]); err != nil {
					return exit.Errorf(exit.Unable, "%w", err)
				}
				return command.Exec(args[2], args[3:])
			}
			return exit.Errorf(exit.Usage, "only lexfs run uses this command")
		},
	}
}
