package main

import (
	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/internal/daemon"
)

func init() { commands = append(commands, newUnmount) }

func newUnmount() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "unmount MOUNTPOINT",
		Aliases: []string{"umount"},
		Short:   "Take this node out of its job",
		Long: `Removes the mount and returns when this node's data is stored. Its daemon goes on serving its peers
until they have all left. Files that are still open for writing take no more writes, and "lexfs check"
calls them interrupted.

Exits 1 if data was lost. A dead daemon's mount is removed too, with status 1.`,
		Args: arguments("MOUNTPOINT"),
		RunE: storing(daemon.Unmount),
	}
	cmd.Flags().Bool("json", false, "print the outcome as one JSON object")
	return cmd
}
