package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/lexfs/lexfs/internal/checkpoint/check"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/daemon"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/printable"
)

func init() { commands = append(commands, newCheck) }

func newCheck() *cobra.Command {
	var (
		o                 check.Options
		latest, rulesFile string
		asJSON            bool
	)
	cmd := &cobra.Command{
		Use:   "check PATH...",
		Short: "Say whether files can be trusted",
		Long: `Say whether a file, or every file under a directory, can be trusted. It needs no daemon.

  complete     its checksum matches                                    status 0
  unverified   nothing is recorded of it                               status 0
  incomplete   it is in flight in a live or dead job, or lost data     status 1
  interrupted  it was open for writing when its job was stopped        status 1
  corrupt      its size or checksum is not its description's           status 1
  unreadable   this user, or this version of lexfs, cannot check it    status 3

With --latest, print only the path of the newest good file that matches, or exit with status 1.
A glob that ends in / matches directories. One is good if all of its files are, and it has no fewer than
the one before it.`,
		Example: "  lexfs check /scratch/run\n  restart=$(lexfs check /scratch/run --latest 'ckpt.*.lat')",
		Args: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("latest") {
				return nil
			}
			return cobra.MinimumNArgs(1)(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			var known *rules.Rules
			if rulesFile != "" {
				var err error
				if known, err = rules.Load(rulesFile); err != nil {
					return err
				}
			}
			progress := newProgressLine(cmd, "checked")
			o.Progress, o.Log, o.Ask = progress.update, logger(cmd), daemon.Check
			places := args
			if len(places) == 0 {
				places = []string{latest}
			}
			for _, path := range places {
				if err := mounts.PrepareCheck(path, o.Log); err != nil {
					return err
				}
			}
			result := struct {
				OK     bool         `json:"ok"`
				Latest string       `json:"latest,omitempty"`
				Files  []check.File `json:"files"`
			}{}
			var err error
			wantLatest := cmd.Flags().Changed("latest")
			if wantLatest {
				result.Latest, result.Files, err = check.Latest(latest, args, o)
			} else if result.Files, err = check.Paths(args, o); err == nil {
				err = check.Err(result.Files)
			}
			progress.erase()
			switch {
			case asJSON:
				for i := 0; known != nil && i < len(result.Files); i++ {
					result.Files[i].Values = known.Values(result.Files[i].Path)
				}
				result.OK, result.Files = err == nil, append([]check.File{}, result.Files...)
				return cmp.Or(printJSON(cmd, result), err)
			case wantLatest:
				return cmp.Or(printLatest(cmd.OutOrStdout(), result.Latest), err)
			}
			return cmp.Or(printVerdicts(cmd.OutOrStdout(), result.Files), err)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.State, "state", "", "the `directory` that the job was given as --state")
	allowEnv(flags)
	flags.StringVar(&latest, "latest", "", "print the newest good file that matches this `glob`, or directory if it ends in /")
	flags.StringVar(&rulesFile, "rules", "", "with --json, give the values of each name's placeholders in this rules `file`")
	flags.BoolVar(&asJSON, "json", false, "print one JSON object")
	return cmd
}

func printLatest(out io.Writer, path string) error {
	if path == "" {
		return nil
	}
	// A script needs the name as it is.
	if f, ok := out.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		path = printable.Name(path)
	}
	_, err := fmt.Fprintln(out, path)
	return err
}

func printVerdicts(out io.Writer, files []check.File) error {
	w := bufio.NewWriter(out)
	for _, f := range files {
		fmt.Fprintf(w, "%-11s  %s", f.Status, printable.Name(f.Path))
		if f.Reason != "" {
			fmt.Fprintf(w, ": %s", printable.Name(f.Reason))
		}
		fmt.Fprintln(w)
	}
	return w.Flush()
}
