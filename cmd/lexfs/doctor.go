package main

import (
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/internal/command"
	"github.com/lexfs/lexfs/internal/doctor"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/printable"
)

func init() { commands = append(commands, newDoctor) }

func newDoctor() *cobra.Command {
	var f jobFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor BACKING",
		Short: "Check that lexfs can run here, and say what to do if not",
		Long: `Checks FUSE, the kernel, the launcher, the backing filesystem and its striping, the network and the
memory limit, and ends with a trial mount in a temporary directory inside BACKING. As a line of a
batch script, it makes that trial on every node of the job. Give it the flags that the job will have.

Warnings alone exit 0; a failure exits 3.`,
		Example: "  lexfs doctor /scratch/run\n  salloc -N 2 lexfs doctor /scratch/run --interface 'hsn*'",
		Args:    arguments("BACKING"),
		RunE: func(cmd *cobra.Command, args []string) error {
			backing, err := filepath.Abs(args[0])
			if err != nil {
				return err
			}
			if info, err := os.Stat(backing); err != nil && !mounts.Stale(backing) {
				return exit.Errorf(exit.Usage, "%w: name the directory that the job writes to, and create it first", err)
			} else if err == nil && !info.IsDir() {
				return exit.Errorf(exit.Usage, "%q is not a directory: name the directory that the job writes to", backing)
			}
			o := doctor.Options{MPI: f.mpi, MPICC: f.mpicc}
			if o.Plan, _, err = f.plan(cmd, backing); err != nil {
				return err
			}
			if o.Daemon, err = f.daemon(cmd); err != nil {
				return err
			}
			return examine(cmd, o, asJSON)
		},
	}
	f.add(cmd)
	f.addNamespace(cmd)
	cmd.Flags().Bool("fail-fast", false, "has no effect, so that doctor takes the flags of run")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	return cmd
}

func examine(cmd *cobra.Command, o doctor.Options, asJSON bool) error {
	ctx, stop := signal.NotifyContext(cmd.Context(), command.StopSignals...)
	defer stop()
	var findings []doctor.Finding
	var failed []string
	ok := doctor.Run(ctx, o, func(f doctor.Finding) {
		findings = append(findings, f)
		if f.Level == doctor.Failure {
			failed = append(failed, f.Check)
		}
		if asJSON {
			return
		}
		fmt.Fprintf(cmd.OutOrStdout(), "%-8s %s: %s\n", f.Level, f.Check, printable.Line(f.Found))
		if f.Advice != "" {
			fmt.Fprintf(cmd.OutOrStdout(), "%-8s %s.\n", "", printable.Line(f.Advice))
		}
	})
	if asJSON {
		if err := printJSON(cmd, map[string]any{"backing": o.Backing, "ok": ok, "findings": findings}); err != nil {
			return err
		}
	}
	if !ok {
		return exit.Errorf(exit.Unable, "lexfs cannot run here yet: see the advice on %s", strings.Join(failed, " and "))
	}
	return nil
}
