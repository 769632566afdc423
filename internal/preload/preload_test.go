package preload

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/jobtest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// isolate gives the test its own cache and temporary directories, which other users could enter.
func isolate(t *testing.T) (cache, temporary string) {
	base, err := os.MkdirTemp("", "lexfs-preload-")
	must(t, err)
	t.Cleanup(func() { os.RemoveAll(base) })
	cache, temporary = filepath.Join(base, "cache"), filepath.Join(base, "tmp")
	for _, dir := range []string{base, cache, temporary} {
		must(t, os.MkdirAll(dir, 0o755))
		must(t, os.Chmod(dir, 0o755))
	}
	t.Setenv("XDG_CACHE_HOME", cache)
	t.Setenv("TMPDIR", temporary)
	t.Setenv("SLURM_JOB_ID", "")
	return cache, temporary
}

func TestUnsafeCacheIsNotUsed(t *testing.T) {
	for name, spoil := range map[string]func(t *testing.T, cache, dir string){
		"open to all":       func(t *testing.T, _, dir string) { must(t, os.Mkdir(dir, 0o700)); must(t, os.Chmod(dir, 0o777)) },
		"open to the group": func(t *testing.T, _, dir string) { must(t, os.Mkdir(dir, 0o700)); must(t, os.Chmod(dir, 0o770)) },
		"open parent":       func(t *testing.T, cache, _ string) { must(t, os.Chmod(cache, 0o777)) },
		"a link":            func(t *testing.T, cache, dir string) { must(t, os.Symlink(cache, dir)) },
		"a space":           func(t *testing.T, cache, _ string) { t.Setenv("XDG_CACHE_HOME", filepath.Join(cache, "my cache")) },
		"another user's": func(t *testing.T, _, dir string) {
			jobtest.NeedRoot(t)
			must(t, os.Mkdir(dir, 0o755))
			must(t, os.Chown(dir, 54321, 54321))
		},
		"another group's parent": func(t *testing.T, cache, _ string) {
			jobtest.NeedRoot(t)
			must(t, os.Chown(cache, 0, 54321))
			must(t, os.Chmod(cache, 0o775))
		},
	} {
		t.Run(name, func(t *testing.T) {
			cache, temporary := isolate(t)
			spoil(t, cache, filepath.Join(cache, "lexfs"))
			dir, err := cacheDir()
			if err != nil || filepath.Dir(dir) != temporary || !NodeLocal(filepath.Join(dir, "library")) {
				t.Fatalf("cache %q, %v; want one in %s", dir, err, temporary)
			}
			must(t, os.Chmod(dir, 0o777))
			if dir, err := cacheDir(); err == nil {
				t.Errorf("took %s when neither place was safe", dir)
			}
		})
	}
}

func TestSeveralNodesNeverUseTheTemporaryDirectory(t *testing.T) {
	cache, _ := isolate(t)
	must(t, os.Chmod(cache, 0o777))
	t.Setenv("SLURM_JOB_ID", "7")
	t.Setenv("SLURM_JOB_NUM_NODES", "2")
	if dir, err := cacheDir(); err == nil || !strings.Contains(err.Error(), "XDG_CACHE_HOME") {
		t.Errorf("cache %q, %v; want advice", dir, err)
	}
}

func TestBuild(t *testing.T) {
	const mpicc = "mpicc.mpich -Wall -Wextra -Werror"
	jobtest.Need(t, "mpicc.mpich")
	cache, _ := isolate(t)
	var racers sync.WaitGroup
	paths := make([]string, 2)
	for i := range paths {
		racers.Go(func() {
			var err error
			if paths[i], err = Build(t.Context(), mpicc); err != nil {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	if all, _ := filepath.Glob(filepath.Join(cache, "lexfs", "*")); paths[0] != paths[1] || !slices.Equal(all, paths[:1]) {
		t.Fatalf("built %q, and the cache holds %q", paths, all)
	}

	path := paths[0]
	rebuilt := func() bool {
		old, err := os.Open(path) // held open so that its inode number is not reused
		must(t, err)
		defer old.Close()
		before, err := old.Stat()
		must(t, err)
		_, err = Build(t.Context(), mpicc)
		must(t, err)
		after, err := os.Stat(path)
		must(t, err)
		return !os.SameFile(before, after)
	}
	if rebuilt() {
		t.Error("a cached library was built again")
	}
	if must(t, os.Chmod(path, 0o666)); !rebuilt() {
		t.Error("a library that others could write was trusted")
	}
	if must(t, os.Truncate(path, 5000)); !rebuilt() {
		t.Error("a library that was cut short was trusted")
	}
}

func TestBuildWithoutMPI(t *testing.T) {
	isolate(t)
	for _, mpicc := range []string{"no-such-mpicc", "false"} {
		if _, err := Build(t.Context(), mpicc); exit.Code(err) != exit.Unable || !strings.Contains(err.Error(), "--mpicc") {
			t.Errorf("%s: %v; want advice and status 3", mpicc, err)
		}
	}
}

func TestEnviron(t *testing.T) {
	for given, want := range map[string]string{
		"A=1":                                      "A=1 LD_PRELOAD=/l.so OMPI_MCA_mca_base_env_list_internal=LD_PRELOAD",
		"SLURM_JOB_ID=1 LD_PRELOAD=/p.so":          "SLURM_JOB_ID=1 LD_PRELOAD=/p.so:/l.so",
		"SLURM_JOB_ID=1 LD_PRELOAD=/l.so":          "SLURM_JOB_ID=1 LD_PRELOAD=/l.so",
		"OMPI_MCA_mca_base_env_list=A LD_PRELOAD=": "LD_PRELOAD=/l.so OMPI_MCA_mca_base_env_list=A;LD_PRELOAD",
	} {
		if got := strings.Join(Environ(strings.Fields(given), "/l.so"), " "); got != want {
			t.Errorf("%s became %s, want %s", given, got, want)
		}
	}
}

// The stand-in for ssh starts the "remote" side here, and like ssh with a bare environment.
func TestOpenMPIForwardsTheLibrary(t *testing.T) {
	jobtest.Need(t, "mpirun.openmpi")
	ssh := filepath.Join(t.TempDir(), "remote")
	must(t, os.WriteFile(ssh, []byte("#!/bin/sh\nshift\nexec env -i PATH=\"$PATH\" HOME=/ sh -c \"$*\"\n"), 0o755))
	cmd := exec.Command("mpirun.openmpi", "--allow-run-as-root", "--mca", "plm_rsh_agent", ssh, "--mca", "oob_tcp_if_include", "lo",
		"-x", "PATH", "-H", "127.0.0.2", "-n", "1", "printenv", "LD_PRELOAD")
	cmd.Env = Environ(append(jobtest.Env(), "LD_PRELOAD="), "libm.so.6")
	if r := jobtest.Spawn(t, cmd).Wait(); r.Stdout != "libm.so.6\n" {
		t.Errorf("the rank has LD_PRELOAD %q", r.Stdout)
	}
}
