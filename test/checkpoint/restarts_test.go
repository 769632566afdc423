package checkpoint

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// Each script infers a rule, dumps on four ranks and restarts on six. The unbroken run has six ranks and no lexfs.
func TestRestartsFromInferredRulesEndAsUnbrokenRuns(t *testing.T) {
	jobtest.Need(t, "mpif90", "gfortran", "mpirun")
	interpreter := python(t, "mpi4py")
	for _, c := range []struct {
		code, grid, inferredGrid, namedGrid string
		blocks, inferredFile, namedFile     string
		read                                []string // a part and an index
		want                                string
	}{
		{"pencil", "2x3x1", "2x3x1x1", "2x3x1", "proc*/var.dat", "var.all", "var.all", []string{"y", "3"}, "shape (30,)\n0.7\n"},
		{"dales", "3x2x1", "3x2x1", "3x2", "initd000h20m*", "initd000h20m*.all", "initd000h20m.all", []string{"timee"}, "shape ()\n1200000\n"},
		{"heat", "2x3", "2x3", "2x3", "heat.20.*.npy", "heat.20.all.npy", "heat.20.npy", nil, "data <f8 (50, 38)\n"},
	} {
		t.Run(c.code, func(t *testing.T) {
			t.Parallel()
			dir, unbroken, split, joined := mountableDir(t), t.TempDir(), t.TempDir(), t.TempDir()
			t.Cleanup(func() { jobtest.ForceUnmount(dir + "/run") })
			shell(t, []string{"PYTHON=" + interpreter}, example(t, "restarts/run.sh"), c.code, dir)

			program := []string{filepath.Join(dir, c.code)}
			if c.code == "heat" {
				program = []string{interpreter, example(t, "restarts/heat.py")}
			}
			for rank := range 6 {
				must(t, os.Mkdir(fmt.Sprint(unbroken, "/proc", rank), 0o755))
			}
			shell(t, nil, append(append([]string{"mpirun", "-n", "6"}, program...), unbroken, c.grid, "0", "20")...)
			shell(t, []string{"GRID=" + c.inferredGrid}, "lexfs", "convert", "split", dir+"/run", split, "--rules", dir+"/rules.toml")
			blocks, err := filepath.Glob(filepath.Join(unbroken, c.blocks))
			if err != nil || len(blocks) != 6 {
				t.Fatalf("the unbroken run wrote %q, %v", blocks, err)
			}
			for _, block := range blocks {
				if name := block[len(unbroken):]; !bytes.Equal(read(t, split, name), read(t, block)) {
					t.Errorf("%s differs from that of the unbroken run", name)
				}
			}

			// The rule that has been given names describes the same file, and numpy finds its parts by them.
			named, env := example(t, "restarts/"+c.code+".toml"), []string{"GRID=" + c.namedGrid}
			shell(t, env, "lexfs", "infer", unbroken, "--rules", named)
			shell(t, env, "lexfs", "convert", "join", unbroken, joined, "--rules", named)
			inferred, err := filepath.Glob(filepath.Join(dir, "run", c.inferredFile))
			if err != nil || len(inferred) != 1 || !bytes.Equal(read(t, inferred[0]), read(t, joined, c.namedFile)) {
				t.Errorf("%q is not the named rule's file: %v", inferred, err)
			}
			if out := shell(t, nil, append([]string{interpreter, example(t, "numpy/read.py"), filepath.Join(joined, c.namedFile)}, c.read...)...); out != c.want {
				t.Errorf("numpy read %q", out)
			}
		})
	}
}
