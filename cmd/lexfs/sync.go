package main

import (
	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/internal/daemon"
)

func init() { commands = append(commands, newSync) }

func newSync() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sync MOUNTPOINT",
		Short: "Make all of the job's data durable",
		Long: `Returns when everything that any node of the job has written is durable. Otherwise it exits 1 and
names the files and the causes. One call, on any node, covers the whole job.`,
		Args: arguments("MOUNTPOINT"),
		RunE: storing(daemon.Sync),
	}
	cmd.Flags().Bool("json", false, "print the outcome as one JSON object")
	return cmd
}
