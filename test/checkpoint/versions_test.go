package checkpoint

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// Each sample was written on a grid of 2x1 by the first lexfs that had its version. Never make them anew.
func TestStoredFilesOfEveryVersionOpenUnchanged(t *testing.T) {
	for version, want := range map[string]string{
		"version1": "hi\x0a\x00\x00\x00fFgGhHiIj\n\x0a\x00\x00\x00",
		"version2": "hi\x0d\x00\x00\x00fFgGhHiIjJt1\n\x0d\x00\x00\x00",
	} {
		t.Run(version, func(t *testing.T) {
			sample, dir, blocks, joined := "testdata/"+version, mountableDir(t), t.TempDir(), t.TempDir()
			must(t, os.CopyFS(dir, os.DirFS(sample)))
			rules := dir + "/rules.toml"
			if out := shell(t, nil, "lexfs", "check", dir+"/all"); !strings.HasPrefix(out, "complete ") {
				t.Errorf("check printed %q", out)
			}
			job := jobtest.Start(t, jobtest.Options{Nodes: 1, Backing: []string{dir},
				Flags: []string{"--rules", rulesFile(t, strings.Replace(string(read(t, rules)), "${GRID}", "1x2", 1))}})
			read(t, job.Path(0, "b.00"))
			if got := string(read(t, job.Path(0, "b.01"))); got != want {
				t.Errorf("on another grid, rank 1 reads %q", got)
			}
			job.Stop()

			// The same blocks still give the same file, which the older lexfs can therefore read.
			env := []string{"GRID=2x1"}
			shell(t, env, "lexfs", "convert", "split", dir, blocks, "--rules", rules)
			write(t, blocks+"/all", "head:")
			shell(t, env, "lexfs", "convert", "join", blocks, joined, "--rules", rules)
			for _, name := range []string{"all", "all.json"} {
				if got := read(t, joined, name); !bytes.Equal(got, read(t, sample, name)) {
					t.Errorf("%s is now %s", name, got)
				}
			}
		})
	}
}
