package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/lexfs/lexfs/internal/daemon"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/printable"
	"github.com/lexfs/lexfs/internal/report"
)

func init() { commands = append(commands, newStatus) }

type statusFlags struct {
	json, watch bool
	interval    timeout
}

func newStatus() *cobra.Command {
	f := statusFlags{interval: timeout(time.Second)}
	cmd := &cobra.Command{
		Use:   "status MOUNTPOINT",
		Short: "Show a running job's peers, files, memory, rates and time per stage",
		Long: `Shows every node of the job that MOUNTPOINT belongs to. Rates are since the daemons started, or
under --watch since the last refresh. --watch ends with the mount, or at an interrupt.

Exits 1 if a file has failed or a node does not answer.`,
		Example: "  srun --jobid 1234 --overlap -N1 -n1 --pty lexfs status /scratch/run --watch",
		Args:    arguments("MOUNTPOINT"),
		RunE:    func(cmd *cobra.Command, args []string) error { return f.run(cmd, args[0]) },
	}
	cmd.Flags().BoolVar(&f.json, "json", false, "print one JSON object; under --watch, one to a line")
	cmd.Flags().BoolVar(&f.watch, "watch", false, "keep refreshing")
	cmd.Flags().Var(&f.interval, "interval", "the time between refreshes")
	return cmd
}

func (f statusFlags) run(cmd *cobra.Command, mountpoint string) error {
	now, err := daemon.Status(mountpoint)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	for before := []report.Node(nil); ; {
		if err := f.print(cmd, now, before); err != nil {
			return err
		}
		if !f.watch {
			return health(now)
		}
		select {
		case <-ctx.Done():
			return health(now)
		case <-time.After(time.Duration(f.interval)):
		}
		next, err := daemon.Status(mountpoint)
		if err != nil {
			return watchEnded(mountpoint, now, err)
		}
		before, now = now, next
	}
}

func (f statusFlags) print(cmd *cobra.Command, now, before []report.Node) error {
	out := cmd.OutOrStdout()
	switch {
	case f.json && f.watch:
		return json.NewEncoder(printable.JSON(out)).Encode(report.Sum(now))
	case f.json:
		return printJSON(cmd, report.Sum(now))
	}
	var page bytes.Buffer // written at once, so that a terminal does not flicker
	if file, ok := out.(*os.File); ok && f.watch && term.IsTerminal(int(file.Fd())) {
		page.WriteString("\x1b[H\x1b[2J")
	} else if before != nil {
		page.WriteString("\n")
	}
	report.Status(&page, now, before)
	_, err := page.WriteTo(out)
	return err
}

// watchEnded tells the end of a job from the death of its daemon, which leaves the mount behind.
func watchEnded(mountpoint string, last []report.Node, err error) error {
	if _, again := daemon.Status(mountpoint); exit.Code(again) != exit.Usage {
		return err
	}
	if len(report.Sum(last).Failures) > 0 {
		return quietExit(exit.Data)
	}
	return nil
}

func health(nodes []report.Node) error {
	if job := report.Sum(nodes); len(job.Failures)+len(job.Missing) > 0 {
		return quietExit(exit.Data)
	}
	return nil
}
