package checkpoint

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// numpy itself writes the blocks, and the files that lexfs should make of them.
func TestNpyFilesAreNumpysOwn(t *testing.T) {
	const script = `
import os, sys, numpy as np
os.chdir(sys.argv[1])
os.mkdir("want")
def case(name, shape, dtype, order, axis=0, stored=None):
    a = np.arange(np.prod(shape)).reshape(shape).astype(dtype, order=order)
    np.save(f"want/{name}.npy", a.astype(stored or dtype, order=order))
    for rank, block in enumerate(np.array_split(a, 2, axis)):
        np.save(f"{name}.{rank}.npy", block.copy(order=order))
case("line", (19,), "f4", "F")
case("thin", (3, 5), ">c16", "F")
case("swapped", (4, 3), "<i2", "C", stored=">i2")
case("sites", (3, 4, 5), "f8", "F", axis=1)
case("deep", (3, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 10), "u1", "C")
`
	dir, joined, split := t.TempDir(), t.TempDir(), t.TempDir()
	shell(t, nil, python(t), "-c", script, dir)
	cases := map[string]string{
		"line":    `global = [19]; grid = [2]; dtype = "float32"; order = "F"`,
		"thin":    `global = [3, 5]; grid = [2, 1]; dtype = ">c16"; order = "F"`,
		"swapped": `global = [4, 3]; grid = [2, 1]; dtype = "<i2"; swap = 2; order = "C"`,
		"sites":   `global = [4, 5]; grid = [2, 1]; dtype = "f8"; element = 24; order = "F"`,
		"deep":    `global = "3.2.2.2.2.2.2.2.2.2.2.10"; grid = "2.1.1.1.1.1.1.1.1.1.1.1"; dtype = "u1"; order = "C"`,
	}
	var text string
	for name, keys := range cases {
		text += fmt.Sprintf(`[[array]]; blocks = "%s.{rank}.npy"; file = "%[1]s.npy"; header = "npy"; rank_order = "c"; %s; `, name, keys)
	}
	rules := rulesFile(t, strings.ReplaceAll(text, "; ", "\n"))
	shell(t, nil, "lexfs", "convert", "join", dir, joined, "--rules", rules)
	shell(t, nil, "lexfs", "convert", "split", dir+"/want", split, "--rules", rules)
	for name := range cases {
		if !bytes.Equal(read(t, joined, name+".npy"), read(t, dir, "want", name+".npy")) {
			t.Errorf("%s.npy is not what numpy saves", name)
		}
		if block := name + ".1.npy"; !bytes.Equal(read(t, split, block), read(t, dir, block)) {
			t.Errorf("%s is not what numpy saves", block)
		}
	}
	if out := shell(t, nil, python(t), example(t, "numpy/read.py"), joined+"/swapped.npy", "data", "3", "1"); out != "shape (4, 3)\n10\n" {
		t.Errorf("numpy read %q", out)
	}

	// The checksum does not cover a header, and the size does not show a wrong one.
	for _, name := range []string{joined + "/thin.npy", dir + "/want/thin.npy", dir + "/thin.0.npy"} {
		must(t, os.WriteFile(name, bytes.Replace(read(t, name), []byte(">c16"), []byte("<c16"), 1), 0o644))
	}
	jobtest.NeedFUSE(t)
	r := jobtest.Lexfs(t, "run", dir+"/want", "--local-nodes", "1", "--memory", "64MiB", "--rules", rules, "--", "sh", "-c", `cat "$LEXFS_DIR/0/thin.0.npy"`)
	if r.Code == 0 || !strings.Contains(r.Stderr, ".npy header is not") {
		t.Errorf("through a mount: %+v", r)
	}
	for _, args := range [][]string{{"check", joined}, {"convert", "split", dir + "/want", split, "--rules", rules}, {"convert", "join", dir, joined, "--rules", rules}} {
		if r := jobtest.Lexfs(t, args...); r.Code != 1 || !strings.Contains(r.Stdout+r.Stderr, ".npy header is not {'descr': '>c16'") {
			t.Errorf("%s: %+v", args, r)
		}
	}
}

// numpy puts the sites that it finds in C's order, so a wrong shape or order moves them.
func TestNumpyOpensEveryPartOfRandomRules(t *testing.T) {
	const script = `
import sys
sys.path.insert(0, sys.argv[1])
import read
for path in sys.argv[2:]:
    for name, part in read.describe(path).items():
        print(name, read.verify(path, part), read.load(path, part).tobytes("C").hex())
`
	dir, out, all := t.TempDir(), t.TempDir(), drawParts(16)
	var files []string
	var want strings.Builder
	for i, m := range all {
		payloads := m.Payloads(uint64(i))
		for name, block := range m.Blocks(payloads, func(int) uint64 { return 0 }, true) {
			path := filepath.Join(dir, fmt.Sprint("case", i), name)
			must(t, os.MkdirAll(filepath.Dir(path), 0o755))
			write(t, path, string(block))
		}
		files = append(files, filepath.Join(out, fmt.Sprint("case", i), "g/7.lat"))
		for j, p := range m.List {
			if p.Stored() {
				fmt.Fprintf(&want, "p%d True %x\n", j, p.InCOrder(payloads[j]))
			}
		}
	}
	shell(t, nil, "lexfs", "convert", "join", dir, out, "--rules", casesFile(t, all))
	if got := shell(t, nil, append([]string{python(t), "-B", "-c", script, example(t, "numpy")}, files...)...); got != want.String() {
		t.Errorf("numpy read\n%s\nand the model has\n%s", got, &want)
	}
}
