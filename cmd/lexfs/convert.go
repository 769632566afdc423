package main

import (
	"context"
	"fmt"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/lexfs/lexfs/internal/checkpoint/convert"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/printable"
	"github.com/lexfs/lexfs/internal/size"
)

func init() { commands = append(commands, newConvert) }

func newConvert() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "convert join|split FROM_DIR TO_DIR --rules FILE",
		Short: "Turn block files into global files, or back, with no mount",
		Example: "  lexfs convert join old new --rules rules.toml\n" +
			"  GRID=6.4 lexfs convert split new restart --rules rules.toml --only ckpt.200.lat",
		RunE: func(*cobra.Command, []string) error {
			return exit.Errorf(exit.Usage, "say which way: lexfs convert join|split FROM_DIR TO_DIR --rules FILE")
		},
	}
	cmd.AddCommand(conversionCommand(&cobra.Command{
		Use:   "join FROM_DIR TO_DIR --rules FILE",
		Short: "Join each set of block files into a global file and its description",
		Long: `Join each set of block files in FROM_DIR into a global file and its description in TO_DIR.

If any block is missing or has the wrong size, join writes nothing and exits with status 1. An older
global file is replaced only once the new one is whole. The blocks are left as they are.`,
		Example: "  lexfs convert join old new --rules rules.toml",
	}, convert.Join, "joined", func(o convert.Options, r convert.Result) string {
		return fmt.Sprintf("joined %d blocks into %s", r.Blocks, printable.Name(filepath.Join(o.To, r.File)))
	}))
	cmd.AddCommand(conversionCommand(&cobra.Command{
		Use:   "split FROM_DIR TO_DIR --rules FILE",
		Short: "Split each global file into block files for the rule's grid",
		Long: `Split each global file in FROM_DIR into block files in TO_DIR, for the grid that the rule has now.

The file's checksum is verified on the way. The blocks take their names, replacing any older ones, only
if it matches.`,
		Example: "  GRID=6.4 lexfs convert split new restart --rules rules.toml --only ckpt.200.lat",
	}, convert.Split, "split", func(o convert.Options, r convert.Result) string {
		return fmt.Sprintf("split %s into %d blocks", printable.Name(filepath.Join(o.From, r.File)), r.Blocks)
	}))
	return cmd
}

func conversionCommand(cmd *cobra.Command, run func(context.Context, convert.Options) ([]convert.Result, error),
	verb string, tell func(convert.Options, convert.Result) string,
) *cobra.Command {
	var (
		o         convert.Options
		rulesFile string
		asJSON    bool
	)
	cmd.Args = cobra.ExactArgs(2)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if o.Rules, err = rules.Load(rulesFile); err != nil {
			return err
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM)
		defer stop()
		context.AfterFunc(ctx, stop) // a second signal does not wait for the cleaning up
		progress := newProgressLine(cmd, verb)
		o.From, o.To, o.Progress, o.Log = args[0], args[1], progress.update, logger(cmd)
		results, err := run(ctx, o)
		progress.erase()
		if asJSON {
			if err := printJSON(cmd, map[string]any{"ok": err == nil, "files": append([]convert.Result{}, results...)}); err != nil {
				return err
			}
			return err
		}
		for _, r := range results {
			fmt.Fprintf(cmd.OutOrStdout(), "%s: %s, checksum %v\n", tell(o, r), size.Format(r.Bytes), r.Checksum)
		}
		return err
	}
	flags := cmd.Flags()
	flags.StringVar(&rulesFile, "rules", "", "the rules `file`")
	flags.StringVar(&o.State, "state", "", "the `directory` that the job which wrote the files was given as --state")
	allowEnv(flags)
	flags.StringVar(&o.Only, "only", "", "convert only the checkpoints whose global file's name matches this `glob`")
	flags.BoolVar(&asJSON, "json", false, "print one JSON object")
	cmd.MarkFlagsOneRequired("rules")
	return cmd
}
