package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"

	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/internal/command"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/mountctl"
)

func init() { commands = append(commands, newRun) }

func newRun() *cobra.Command {
	var f jobFlags
	cmd := &cobra.Command{
		Use:   "run BACKING [flags] -- CMD...",
		Short: "Run a command with lexfs mounted on every node of its job",
		Long: `Starts one daemon on each node of the current allocation, or on this machine outside a scheduler, and
mounts over BACKING itself, so that no path in the job changes. Runs CMD with LEXFS_DIR set to the mount,
then syncs, unmounts and reports on each large file.

Where fusermount3 cannot mount, as on a private directory whose server squashes root, the mount is made
in a user namespace that CMD and its tasks enter.

Exits with CMD's status, or 1 if CMD succeeded and data was lost, or if --fail-fast ended it. A signal
makes the daemons sync, and they serve on until CMD ends.`,
		Example: `  lexfs run /scratch/run --mpi -- srun ./simulate
  lexfs run /scratch/run --rules ckpt.toml --fail-fast -- srun ./simulate
  lexfs run /tmp/out --local-nodes 4 -- sh -c 'date >$LEXFS_DIR/0/now; cat $LEXFS_DIR/3/now'`,
		Args: func(cmd *cobra.Command, args []string) error {
			dash := cmd.ArgsLenAtDash()
			if dash < 0 && len(args) > 0 || dash == len(args) && dash > 0 {
				return errors.New("CMD is missing: write it after --")
			}
			return arguments("BACKING")(cmd, args[:max(dash, 0)])
		},
		RunE: func(cmd *cobra.Command, args []string) error { return f.run(cmd, args[0], args[1:]) },
	}
	f.add(cmd)
	f.addNamespace(cmd)
	cmd.Flags().BoolVar(&f.failFast, "fail-fast", false, "at the first lost file, failed checkpoint or dead daemon, say why and end CMD")
	cmd.Flags().Bool("json", false, "after CMD's output, print the report as one JSON object")
	return cmd
}

func (f *jobFlags) run(cmd *cobra.Command, backing string, argv []string) error {
	// Held to the end, so that no signal can cut short the storing of the job's data.
	ctx, stop := signal.NotifyContext(cmd.Context(), command.StopSignals...)
	defer stop()
	plan, rules, err := f.plan(cmd, backing)
	if err != nil {
		return err
	}
	if out := batchLog(cmd); out != nil {
		f.log = report.WatchLog(f.log, out, func(p report.Problem) { fmt.Fprintln(out, p) })
	}
	plan.Log = f.log
	env, err := f.mpiEnv(ctx)
	var job *mountctl.Job
	if err == nil {
		job, err = mountctl.Start(ctx, plan)
	}
	if err != nil {
		if f.fallback != "direct" || exit.Code(err) != exit.Unable || ctx.Err() != nil {
			return err
		}
		return f.runDirect(backing, argv, err)
	}
	if rules != nil {
		for _, array := range rules.Arrays {
			fmt.Fprintf(cmd.ErrOrStderr(), "lexfs: %s\n", array)
		}
	}

	status := exit.Unable
	if err = context.Cause(ctx); err != nil {
		err = exit.Errorf(status, "the command was not started: %w", err)
	} else {
		status, err = job.Run(withStdio(job.Command(argv, env...)))
	}
	stored := showWait(cmd, "storing the job's data")
	nodes, lost := job.Stop()
	stored()
	if err == nil {
		if wantsJSON(cmd) {
			err = printJSON(cmd, struct {
				outcome
				Status int `json:"command_status"`
				report.Job
			}{outcomeOf(lost), status, report.Sum(nodes)})
		} else {
			report.Summary(cmd.ErrOrStderr(), nodes)
		}
		f.warn(cmd, job, nodes, lost != nil)
	}
	switch err = errors.Join(err, lost); {
	case status == exit.OK:
		return err
	case err != nil:
		return exit.Errorf(status, "%w", err)
	}
	return quietExit(status)
}

func withStdio(c *exec.Cmd) *exec.Cmd {
	c.Stdin, c.Stdout, c.Stderr = os.Stdin, os.Stdout, os.Stderr
	return c
}

func (f *jobFlags) runDirect(backing string, argv []string, why error) error {
	f.log.Warn().Err(why).Msg("cannot mount; running the command directly on the backing directory")
	dir, remove, err := command.DirectDir(backing, f.localNodes)
	if err != nil {
		return errors.Join(why, err)
	}
	defer remove()
	status, err := command.Run(withStdio(command.New(dir, argv)), f.log, func() {}, nil)
	if err == nil && status != exit.OK {
		return quietExit(status)
	}
	return err
}

// warn points out the ways in which a job can succeed without lexfs having helped it.
func (f *jobFlags) warn(cmd *cobra.Command, job *mountctl.Job, nodes []report.Node, failed bool) {
	var views, attempts int64
	var warnings []string
	for _, n := range nodes {
		views, attempts = views+n.Views, attempts+n.Attempts
		warnings = append(warnings, n.Warnings...)
	}
	slices.Sort(warnings)
	again := logger(cmd) // the daemons have given these their plain lines
	for _, warning := range slices.Compact(warnings) {
		again.Warn().Msg(warning)
	}
	if failed {
		return // the counters of dead nodes are missing
	}
	if attempts == 0 {
		f.log.Warn().Msgf("nothing came through the mount, passthrough files aside: does the command use paths under %s?", job.Dir)
	}
	if f.mpi && views == 0 {
		f.log.Warn().Msg("no rank used the MPI-IO interposer: the command made no MPI-IO call in the mount, " +
			"or is linked statically, or its launcher dropped LD_PRELOAD, or --mpicc is another MPI's")
	}
}
