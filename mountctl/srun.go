package mountctl

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/moby/sys/mountinfo"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/site"
)

// realSrun is the variable that tells the stand-in where srun is.
const realSrun = "LEXFS_SRUN"

// standInForSrun links this program under the name srun, for the job's commands. site.Srun says why.
func (j *Job) standInForSrun() error {
	if _, err := exec.LookPath("srun"); err != nil || os.Geteuid() == 0 || os.Getenv("SLURM_JOB_ID") == "" {
		return nil
	}
	dir, err := privateDir()
	if err == nil {
		j.undo = append(j.undo, func() { _ = os.RemoveAll(dir) })
		j.srun = filepath.Join(resolve(dir), "srun")
		err = os.Symlink(resolve(j.plan.Binary), j.srun)
	}
	if err != nil {
		return exit.Errorf(exit.Unable, "%w: set TMPDIR to a directory that you can write", err)
	}
	return nil
}

// privateDir prefers a place where nobody else could make the same name on another node, since the PATH
// travels.
func privateDir() (string, error) {
	if cache, err := os.UserCacheDir(); err == nil && os.MkdirAll(cache, 0o700) == nil {
		if dir, err := os.MkdirTemp(cache, "lexfs-srun-"); err == nil {
			return dir, nil
		}
	}
	return os.MkdirTemp("", "lexfs-srun-")
}

// throughStandIn makes cmd, and whatever it starts, use the stand-in.
func (j *Job) throughStandIn(cmd *exec.Cmd) {
	if j.srun == "" {
		return
	}
	srun, _ := exec.LookPath("srun")
	if filepath.Base(cmd.Path) == "srun" && cmd.Err == nil {
		srun, cmd.Path = cmd.Path, j.srun
	}
	if filepath.Base(resolve(srun)) != "srun" { // an outer job's stand-in
		srun = cmp.Or(os.Getenv(realSrun), srun)
	}
	srun, _ = filepath.Abs(srun)
	cmd.Env = append(cmd.Env, realSrun+"="+srun, "PATH="+filepath.Dir(j.srun)+":"+os.Getenv("PATH"))
}

// Srun is the stand-in. It becomes the real srun, and returns only if it cannot.
func Srun(args []string) error {
	srun := os.Getenv(realSrun)
	if srun == "" {
		return exit.Errorf(exit.Usage, "this srun is lexfs's stand-in, which needs %s from lexfs run: keep that variable", realSrun)
	}
	here, _ := os.Getwd() // srun complains of a directory that has no name
	if dir := cmp.Or(os.Getenv("SLURM_REMOTE_CWD"), os.Getenv("SLURM_WORKING_DIR")); filepath.IsAbs(dir) {
		here = dir
	}
	args, err := site.Srun{Dir: here, Closed: closedToSlurm, Help: sync.OnceValue(func() string {
		help, _ := exec.Command(srun, "--help").Output() // without it, Rewrite asks for plainer options
		return string(help)
	})}.Rewrite(args)
	if err != nil {
		return err
	}
	path := slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), func(dir string) bool {
		return strings.HasPrefix(filepath.Base(dir), "lexfs-srun-")
	})
	if err := os.Setenv("PATH", strings.Join(path, ":")); err != nil {
		return err
	}
	return exit.Errorf(exit.Unable, "cannot run %s: %w", srun, syscall.Exec(srun, append([]string{"srun"}, args...), os.Environ()))
}

func closedToSlurm(dir string) bool {
	mountpoint, ok := mountOf(resolve(dir))
	mounts, _ := mountinfo.GetMounts(mountinfo.FSTypeFilter(mountType))
	return ok && !slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool {
		return m.Mountpoint == mountpoint && strings.Contains(m.VFSOptions, "allow_other")
	})
}
