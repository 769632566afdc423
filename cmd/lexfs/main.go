// Command lexfs turns the scattered writes of a parallel job into large aligned ones.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/lexfs/lexfs/internal/command"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/printable"
)

// commands has an entry from each command's file.
var commands []func() *cobra.Command

// quietExit ends the program with a status that needs no message, such as that of the user's command.
type quietExit int

func (q quietExit) Error() string { return fmt.Sprintf("exit status %d", int(q)) }

func main() {
	if filepath.Base(os.Args[0]) == "srun" {
		err := command.Srun(os.Args[1:])
		fmt.Fprintln(os.Stderr, "lexfs:", printable.Error(err))
		os.Exit(exit.Code(err))
	}
	os.Exit(execute(os.Args[1:]))
}

func execute(args []string) int {
	root := newRoot()
	root.SetArgs(args)

	// Whatever fails before a command's own code starts is a mistake on the command line.
	started := false
	for _, cmd := range root.Commands() {
		noteStart(cmd, &started)
	}
	cmd, err := root.ExecuteC()
	if err == nil {
		return exit.OK
	}
	if status, ok := errors.AsType[quietExit](err); ok {
		return int(status)
	}
	message := printable.Error(err)
	if !started {
		message = printable.Lines(err.Error()) // cobra lays out its suggestions
	}
	fmt.Fprintf(os.Stderr, "%s: %s\n", cmd.CommandPath(), strings.TrimSpace(message))
	if !started {
		fmt.Fprintf(os.Stderr, "Usage: %s\nSee '%s --help'.\n", cmd.UseLine(), cmd.CommandPath())
		return exit.Usage
	}
	return exit.Code(err)
}

func noteStart(cmd *cobra.Command, started *bool) {
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			*started = true
			return run(cmd, args)
		}
	}
	for _, sub := range cmd.Commands() {
		noteStart(sub, started)
	}
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "lexfs",
		Short: "A job-wide mount that turns scattered writes into large aligned ones",
		Long: `lexfs mounts over a directory for the life of one parallel job. It sends each byte that a rank
writes to the node that owns that part of the file, and the owner stores it in large aligned pieces.
What lands is one plain file that needs no lexfs to read.

Exit status: 0 all well; 1 data was lost, is incomplete or differs; 2 wrong usage or rules;
3 this machine or job cannot do it.`,
		Example:           "  lexfs doctor /scratch/run\n  lexfs run /scratch/run --mpi -- srun ./simulate",
		SilenceErrors:     true,
		SilenceUsage:      true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error { return flagsFromEnv(cmd.Flags(), os.Getenv) },
	}
	root.PersistentFlags().Var(oneOf(new("info"), "debug", "info", "warn", "error"), "log-level", "the least severe messages to log")
	allowEnv(root.PersistentFlags())
	for _, newCommand := range commands {
		root.AddCommand(newCommand())
	}
	return root
}

// logger writes to standard error: readable lines on a terminal, JSON otherwise.
func logger(cmd *cobra.Command) zerolog.Logger {
	out := printable.JSON(cmd.ErrOrStderr())
	if batchLog(cmd) == nil {
		out = zerolog.ConsoleWriter{Out: cmd.ErrOrStderr(), TimeFormat: time.TimeOnly, NoColor: os.Getenv("NO_COLOR") != "", FormatPrepare: escapeMessage}
	}
	level, err := zerolog.ParseLevel(cmd.Flag("log-level").Value.String())
	if err != nil {
		level = zerolog.InfoLevel
	}
	return zerolog.New(zerolog.SyncWriter(out)).Level(level).With().Timestamp().Logger()
}

// escapeMessage does for a log line's message what the console writer does only for its fields.
func escapeMessage(event map[string]any) error {
	if message, ok := event[zerolog.MessageFieldName].(string); ok {
		event[zerolog.MessageFieldName] = printable.Line(message)
	}
	return nil
}

// batchLog is standard error, or nil if that is a terminal.
func batchLog(cmd *cobra.Command) io.Writer {
	if f, ok := cmd.ErrOrStderr().(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		return nil
	}
	return cmd.ErrOrStderr()
}

// printJSON writes a command's result as one JSON object.
func printJSON(cmd *cobra.Command, v any) error {
	out := json.NewEncoder(printable.JSON(cmd.OutOrStdout()))
	out.SetIndent("", "  ")
	out.SetEscapeHTML(false)
	return out.Encode(v)
}
