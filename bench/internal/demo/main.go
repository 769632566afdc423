// Command demo shows lexfs at work on one machine: eight processes on four simulated nodes write a
// checkpoint as block files, and six on three nodes restart from the one file that lands.
//
//	go run ./bench/internal/demo bin/lexfs
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"

	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/size"
)

// job is one run of the application: the ranks' steps, on a grid and a number of nodes.
type job struct {
	shape lattice.Shape
	nodes int
	steps []ranks.Verb
}

func onGrid(grid ...int64) lattice.Shape {
	return lattice.Shape{Global: []int64{32, 16, 16, 16}, Grid: grid, Element: 576}
}

var jobs = map[string]job{
	"checkpoint": {onGrid(4, 2, 1, 1), 4, []ranks.Verb{ranks.Fill, ranks.Store}},
	"restart":    {onGrid(3, 1, 2, 1), 3, []ranks.Verb{ranks.Clear, ranks.Read, ranks.Check}},
}

// Under `lexfs run` this program is the application too.
const application = "application"

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 1:
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
		err = demo(ctx, args[0])
		stop()
	case len(args) == 3 && args[0] == application:
		err = jobs[args[1]].run(args[2])
	case len(args) == 3 && args[0] == ranks.Subcommand:
		err = ranks.Serve(args[1], args[2])
	default:
		err = exit.Errorf(exit.Usage, "give the path of the lexfs binary")
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(exit.Code(err))
	}
}

func demo(ctx context.Context, lexfs string) error {
	dir, err := os.MkdirTemp("", "lexfs-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	backing := filepath.Join(dir, "backing")
	if err := os.Mkdir(backing, 0o755); err != nil {
		return err
	}

	s := jobs["checkpoint"].shape
	fmt.Printf("A lattice of %s sites of %d bytes (%s) is shared by %d processes on a %s grid.\n",
		lattice.Dots(s.Global), s.Element, size.Format(s.Bytes()), s.Ranks(), lattice.Dots(s.Grid))
	fmt.Printf("Each knows only its own block. This rule tells lexfs where the blocks belong:\n\n%s", s.Rules())
	fmt.Printf("\n1. Four daemons start, and each process writes its block to a file of its own.\n")
	if err := run(ctx, lexfs, dir, backing, "checkpoint"); err != nil {
		return err
	}

	fmt.Printf("\n2. The daemons have gone. The backing directory holds:\n")
	if err := inspect(backing, s); err != nil {
		return err
	}
	fmt.Printf("   Read without lexfs, every byte of %q is in its lexicographic place.\n", lattice.FileName)

	s = jobs["restart"].shape
	fmt.Printf("\n3. Three daemons start, and %d processes restart on the uneven grid %s.\n", s.Ranks(), lattice.Dots(s.Grid))
	if err := run(ctx, lexfs, dir, backing, "restart"); err != nil {
		return err
	}
	fmt.Printf("   Every process read its new block, and every byte was right.\n")
	fmt.Printf("\nDone. To see how fast it is here: %s bench DIR\n", lexfs)
	return nil
}

// run runs a job under `lexfs run`.
func run(ctx context.Context, lexfs, dir, backing, name string) error {
	self, err := os.Executable()
	rules := filepath.Join(dir, name+".toml")
	if err = errors.Join(err, os.WriteFile(rules, []byte(jobs[name].shape.Rules()), 0o644)); err != nil {
		return err
	}
	nodes := strconv.Itoa(jobs[name].nodes)
	fmt.Printf("   $ lexfs run BACKING --local-nodes %s --rules %s.toml -- ./%s\n", nodes, name, name)
	cmd := exec.CommandContext(ctx, lexfs, "run", backing, "--local-nodes", nodes, "--rules", rules,
		"--memory", "128MiB", "--log-level", "warn", "--", self, application, name, dir)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // it unmounts before it exits
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("the %s failed: %w", name, err)
	}
	return nil
}

func (a job) run(dir string) error {
	ctx := context.Background()
	cfg := ranks.Config{Shape: a.shape, Nodes: a.nodes, Listen: "127.0.0.1:0", Dir: dir}
	group, err := ranks.Start(ctx, cfg)
	if err != nil {
		return err
	}
	defer group.Close()
	for _, step := range a.steps {
		_, err := group.Do(ctx, step, ranks.Blocks, func(rank int) string {
			return filepath.Join(os.Getenv("LEXFS_DIR"), strconv.Itoa(cfg.Node(rank)), lattice.BlockName(rank))
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// inspect lists the backing directory and verifies the global file.
func inspect(backing string, s lattice.Shape) error {
	entries, err := os.ReadDir(backing)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			return err
		}
		fmt.Printf("   %10d  %s\n", info.Size(), entry.Name())
		if entry.Name() == lattice.FileName && info.Size() != s.Bytes() {
			return fmt.Errorf("the file should have %d bytes", s.Bytes())
		}
	}
	file, err := os.Open(filepath.Join(backing, lattice.FileName))
	if err != nil {
		return err
	}
	defer file.Close()
	return lattice.CheckFile(file, 0, s.Bytes())
}
