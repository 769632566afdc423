package checkpoint

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

// python finds an interpreter that has numpy and any other modules, which is often not the first on the PATH.
func python(t *testing.T, modules ...string) string {
	needed := strings.Join(append(modules, "numpy"), ", ")
	for _, name := range []string{"python3", "/usr/bin/python3"} {
		if exec.Command(name, "-c", "import "+needed).Run() == nil {
			return name
		}
	}
	jobtest.Skip(t, "this test needs python3 with %s", needed)
	return ""
}

func TestCExample(t *testing.T) {
	jobtest.Need(t, "mpicc", "mpirun")
	dir := mountableDir(t)
	if out := shell(t, nil, example(t, "c/run.sh"), dir); strings.Count(out, "complete ") != 2 {
		t.Errorf("the script printed %q", out)
	}
	var want []float64
	for i := range 50 * 70 {
		want = append(want, float64(1000*(i/70)+i%70+25))
	}
	if !bytes.Equal(read(t, dir, "ramp.25.dat"), native(t, want)) {
		t.Error("the array is not 1000 i + j + 25")
	}
	if out := shell(t, nil, python(t), example(t, "numpy/read.py"), dir+"/ramp.25.dat", "f8", "3", "4"); out != "shape (50, 70)\n3029.0\n" {
		t.Errorf("numpy read %q", out)
	}
}

// The unbroken run has one rank and no lexfs, so its one file holds the whole answer.
func TestFortranStencilRestartsOnMoreRanks(t *testing.T) {
	jobtest.Need(t, "mpif90", "gfortran", "mpirun")
	dir, unbroken := mountableDir(t), t.TempDir()
	if out := shell(t, nil, example(t, "fortran/run.sh"), dir); !strings.Contains(out, "restarted at step 25") {
		t.Errorf("the script printed %q", out)
	}
	shell(t, nil, "mpirun", "-n", "1", dir+"/stencil", unbroken, "1x1x1", "50")

	const row, rows, marker = 8 * (61 + 2), 47 + 2, 4
	var want []byte
	whole := read(t, unbroken, "restart.0000")
	for field := range 3 {
		for y := range rows {
			want = append(want, whole[12+field*(rows*row+2*marker)+marker+y*row:][8:row-8]...)
		}
	}
	if !bytes.Equal(read(t, dir, "restart.dat"), want) {
		t.Error("the answer differs from that of the unbroken run")
	}

	// Offline, the same file gives the very blocks that six ranks write, and they give it back.
	six, split, joined, rules := t.TempDir(), t.TempDir(), t.TempDir(), example(t, "fortran/rules.toml")
	shell(t, nil, "mpirun", "-n", "6", dir+"/stencil", six, "2x3x1", "50")
	shell(t, []string{"GRID=2x3x1"}, "lexfs", "convert", "split", dir, split, "--rules", rules)
	for rank := range 6 {
		if name := fmt.Sprintf("restart.%04d", rank); !bytes.Equal(read(t, split, name), read(t, six, name)) {
			t.Errorf("split made a different %s", name)
		}
	}
	shell(t, []string{"GRID=2x3x1"}, "lexfs", "convert", "join", six, joined, "--rules", rules)
	if !bytes.Equal(read(t, joined, "restart.dat"), want) {
		t.Error("join made a different file")
	}
}

func TestNumpyReadsFortranOrderAndSitesOfSeveralNumbers(t *testing.T) {
	dir, sites := t.TempDir(), make([]float64, 2*4*3*5)
	for i := range sites {
		sites[i] = float64(i)
	}
	must(t, os.WriteFile(dir+"/b.0", native(t, sites), 0o644))
	must(t, os.WriteFile(dir+"/rules", []byte(rule("b.{rank}", "a", "4.3.5", "1.1.1", 16)+"offset = 13\n"), 0o644))
	shell(t, nil, "lexfs", "convert", "join", dir, dir, "--rules", dir+"/rules")
	if out := shell(t, nil, python(t), example(t, "numpy/read.py"), dir+"/a", "f8", "1", "2", "3"); out != "shape (4, 3, 5, 2)\n[90. 91.]\n" {
		t.Errorf("numpy read %q", out)
	}
}

func native(t testing.TB, values []float64) []byte {
	encoded, err := binary.Append(nil, binary.NativeEndian, values)
	must(t, err)
	return encoded
}
