package main

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/benchmark"
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
)

// benchFlags are the flags that bench and ab share.
type benchFlags struct {
	job    jobFlags
	repeat int
	asJSON bool
	report string

	// Set by begin.
	cluster cluster.Config
	rules   *rules.Rules
}

func (f *benchFlags) add(cmd *cobra.Command, repeated string) {
	f.job.add(cmd)
	flags := cmd.Flags()
	f.repeat = 3
	flags.Var((*count)(&f.repeat), "repeat", repeated)
	flags.BoolVar(&f.asJSON, "json", false, "print one JSON object, with every sample")
	flags.StringVar(&f.report, "report", "", "also write a self-contained HTML page of plots to this `FILE`")
}

// begin checks the flags before any time is spent. A signal ends the context, so that mounts and
// scratch files are cleared away.
func (f *benchFlags) begin(cmd *cobra.Command, dir string) (_ context.Context, finish func(), err error) {
	if f.repeat < 1 {
		return nil, nil, exit.Errorf(exit.Usage, "--repeat must be at least 1")
	}
	if err := writable(f.report); err != nil {
		return nil, nil, exit.Errorf(exit.Usage, "cannot write the report to %s: %w", f.report, err)
	}
	f.cluster = cluster.Config{Listen: f.job.config.Listen, Interface: f.job.config.Interface, MPI: f.job.mpi, MPICC: f.job.mpicc, Fallback: f.job.fallback == "direct"}
	if f.cluster.Plan, f.rules, err = f.job.plan(cmd, dir); err != nil {
		return nil, nil, err
	}
	ctx, cancel := context.WithCancelCause(cmd.Context())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	go func() {
		select {
		case s := <-signals:
			cancel(exit.Errorf(128+int(s.(syscall.Signal)), "stopped by a signal (%v)", s))
		case <-ctx.Done():
		}
	}()
	return ctx, func() { signal.Stop(signals); cancel(nil) }, nil
}

func writable(path string) error {
	switch info, err := os.Stat(path); {
	case path == "":
		return nil
	case errors.Is(err, os.ErrNotExist):
		return unix.Access(filepath.Dir(path), unix.W_OK)
	case err == nil && info.IsDir():
		return unix.EISDIR
	}
	return unix.Access(path, unix.W_OK)
}

// show prints a result and writes its report.
func (f *benchFlags) show(cmd *cobra.Command, result benchmark.Result) (err error) {
	p := result.Page()
	if f.asJSON {
		err = printJSON(cmd, result)
	} else {
		err = p.WriteText(cmd.OutOrStdout())
	}
	if f.report != "" {
		var html bytes.Buffer
		if err = errors.Join(err, p.WriteHTML(&html)); html.Len() > 0 {
			err = errors.Join(err, os.WriteFile(f.report, html.Bytes(), 0o666))
		}
	}
	switch {
	case p.Failed && f.asJSON:
		var lines []error // only joined errors keep their own lines
		for line := range strings.SplitSeq(p.Verdict, "\n") {
			lines = append(lines, errors.New(line))
		}
		return errors.Join(append(lines, err)...)
	case p.Failed && err == nil:
		return quietExit(exit.Data)
	case !p.Failed && err != nil:
		return exit.Errorf(exit.Unable, "%w", err)
	}
	return err
}

// choices is a flag that takes a list of words. It may be repeated.
type choices struct {
	values *[]string
	words  []string
}

func someOf(values *[]string, words ...string) pflag.Value { return choices{values, words} }

func (c choices) String() string { return strings.Join(*c.values, ",") }
func (c choices) Type() string   { return "list" }

func (c choices) Set(text string) error {
	for _, field := range strings.Fields(strings.ReplaceAll(text, ",", " ")) {
		var word string
		if err := oneOf(&word, c.words...).Set(field); err != nil {
			return err
		}
		if !slices.Contains(*c.values, word) {
			*c.values = append(*c.values, word)
		}
	}
	return nil
}
