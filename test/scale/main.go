// Command scale measures what `lexfs bench` does not: how daemons behave as the job and the file grow.
//
//	go run ./test/scale daemons   4 to 128 daemons writing one file and then idle
//	go run ./test/scale engines   the calls of a checkpoint on up to 1,024 nodes in one process, and a model of more
//	go run ./test/scale tenfold   a file, and one ten times as large, with little memory
//	go run ./test/scale exchange  the exchange alone, beside raw TCP
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/rs/zerolog"
	"github.com/spf13/pflag"

	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/exit"
)

type options struct {
	lexfs, dir string
	flags      []string
	block      []int64
	repeat     int
	patience   time.Duration

	nodes       []int
	pause, idle time.Duration
	machine     machine

	span time.Duration
}

var experiments = map[string]func(options, context.Context) (page.Page, error){
	"daemons": options.daemons, "engines": options.engines, "tenfold": options.tenfold, "exchange": options.exchange,
}

func main() {
	var err error
	if len(os.Args) == 4 && os.Args[1] == ranks.Subcommand {
		err = ranks.Serve(os.Args[2], os.Args[3])
	} else {
		err = run()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "scale:", err)
		os.Exit(exit.Code(err))
	}
}

func run() error {
	var o options
	pflag.StringVar(&o.lexfs, "lexfs", "bin/lexfs", "the binary to measure")
	pflag.StringVar(&o.dir, "dir", os.TempDir(), "the backing directory, in which {node} is a node's index")
	pflag.StringArrayVar(&o.flags, "flag", nil, "a flag for the daemons, after --memory=32MiB; may be repeated")
	pflag.Int64SliceVar(&o.block, "block", nil, "sites of 576 bytes in a rank's block (default 8,8,16,16, or 8,8,16,64 for tenfold)")
	pflag.IntVar(&o.repeat, "repeat", 3, "samples of each rate and cost")
	pflag.DurationVar(&o.patience, "peer-timeout", 0, "raise this if the cores starve a daemon; it slows heartbeats too (default: the daemons' own)")
	pflag.IntSliceVar(&o.nodes, "nodes", nil, "the sizes of job (default 4,16,64,128 for daemons, and 128,1024 for engines)")
	pflag.DurationVar(&o.pause, "pause", 15*time.Second, "daemons: the wait between the write and the idle time")
	pflag.DurationVar(&o.idle, "idle", 20*time.Second, "daemons: how long to watch them idle")
	pflag.Float64Var(&o.machine.cores, "cores", 8, "model: the cores of a node that serve its I/O")
	pflag.Float64Var(&o.machine.perGB, "cpu", 3.1, "model: CPU seconds that a node spends on each GB")
	pflag.Float64Var(&o.machine.link, "link", 12500, "model: MB/s that a node can send")
	pflag.Float64Var(&o.machine.storage, "storage", 1480, "model: MB/s that a node can store in large writes")
	pflag.Float64Var(&o.machine.filesystem, "filesystem", 2e6, "model: MB/s that the whole filesystem can store")
	pflag.DurationVar(&o.span, "span", 2*time.Second, "exchange and engines: the length of a sample")
	pflag.Parse()

	experiment := experiments[pflag.Arg(0)]
	if experiment == nil || pflag.NArg() > 1 {
		return exit.Errorf(exit.Usage, "give one of daemons, engines, tenfold and exchange; --help lists the flags")
	}
	if o.repeat < 1 || o.block != nil && len(o.block) != 4 {
		return exit.Errorf(exit.Usage, "--repeat must be at least 1, and --block has four dimensions")
	}
	if slices.ContainsFunc(o.nodes, func(n int) bool { return n < 2 }) {
		return exit.Errorf(exit.Usage, "each of --nodes must be at least 2")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	result, err := experiment(o, ctx)
	if len(result.Sections) > 0 { // what was measured before a failure still holds
		err = errors.Join(err, result.WriteText(os.Stdout))
	}
	return err
}

var log = zerolog.New(zerolog.ConsoleWriter{Out: os.Stderr, TimeFormat: time.TimeOnly, NoColor: true}).With().Timestamp().Logger()
