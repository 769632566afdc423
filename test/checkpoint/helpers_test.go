package checkpoint

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/lexfs/lexfs/internal/jobtest"
)

var must = jobtest.Must

func read(t testing.TB, path ...string) []byte {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return content
}

func example(t testing.TB, name string) string {
	return filepath.Join(jobtest.Root(t), "examples", name)
}

// shell runs a command that must succeed, with lexfs on the PATH and MPI kept on this machine.
func shell(t testing.TB, env []string, command ...string) string {
	t.Helper()
	bin := t.TempDir()
	must(t, os.Symlink(jobtest.Binary(t), filepath.Join(bin, "lexfs")))
	cmd := exec.Command("env", command...)
	cmd.Env = append(jobtest.Env(), "PATH="+bin+":"+os.Getenv("PATH"), "LEXFS_MEMORY=64MiB",
		"UCX_TLS=self,sm", "HWLOC_COMPONENTS=-gl,-opencl,-pci", "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe",
		"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1", "OMPI_MCA_orte_tmpdir_base="+bin,
		"OMPI_MCA_rmaps_base_oversubscribe=1", "OMPI_MCA_hwloc_base_binding_policy=none", "OMPI_MCA_mpi_yield_when_idle=1",
		"OMPI_MCA_oob_tcp_if_include=lo", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,vader")
	cmd.Env = append(cmd.Env, env...)
	r := jobtest.Spawn(t, cmd).Wait()
	if r.Code != 0 {
		t.Fatalf("%s: status %d\n%s", command, r.Code, r.Stdout)
	}
	return r.Stdout
}

func mountableDir(t *testing.T) string {
	jobtest.NeedFUSE(t)
	dir := t.TempDir()
	t.Cleanup(func() { jobtest.ForceUnmount(dir) })
	return dir
}

func rule(blocks, file, global, grid string, element int) string {
	return fmt.Sprintf("[[array]]\nblocks = %q\nfile = %q\nglobal = %q\ngrid = %q\nelement = %d\norder = 'fortran'\nrank_order = 'fortran'\n",
		blocks, file, global, grid, element)
}

func rulesFile(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "rules.toml")
	must(t, os.WriteFile(path, []byte(text), 0o644))
	return path
}
