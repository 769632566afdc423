package command

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/mounts"
	"github.com/lexfs/lexfs/internal/site"
)

// realSrun is the variable that tells the stand-in where srun is.
const realSrun = "LEXFS_SRUN"

// SrunStandIn is a link to lexfs under the name srun, for a job's commands. site.Srun says why they need it.
type SrunStandIn struct{ link string }

// NewSrunStandIn returns nil where no stand-in is needed: outside a Slurm job, and for root.
func NewSrunStandIn(lexfs string) (*SrunStandIn, error) {
	if _, err := exec.LookPath("srun"); err != nil || os.Geteuid() == 0 || os.Getenv("SLURM_JOB_ID") == "" {
		return nil, nil
	}
	s := &SrunStandIn{}
	dir, err := privateDir()
	if err == nil {
		s.link = filepath.Join(mounts.Resolve(dir), "srun")
		if err = os.Symlink(mounts.Resolve(lexfs), s.link); err != nil {
			s.Remove()
		}
	}
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "%w: set TMPDIR to a directory that you can write", err)
	}
	return s, nil
}

// Remove deletes the link and its directory.
func (s *SrunStandIn) Remove() { _ = os.RemoveAll(filepath.Dir(s.link)) }

// privateDir prefers a place where nobody else could make the same name on another node, since srun
// gives its PATH to every node.
func privateDir() (string, error) {
	if cache, err := os.UserCacheDir(); err == nil && os.MkdirAll(cache, 0o700) == nil {
		if dir, err := os.MkdirTemp(cache, "lexfs-srun-"); err == nil {
			return dir, nil
		}
	}
	return os.MkdirTemp("", "lexfs-srun-")
}

// Apply makes cmd, and whatever it starts, use the stand-in.
func (s *SrunStandIn) Apply(cmd *exec.Cmd) {
	srun, _ := exec.LookPath("srun")
	if filepath.Base(cmd.Path) == "srun" && cmd.Err == nil {
		srun, cmd.Path = cmd.Path, s.link
	}
	if filepath.Base(mounts.Resolve(srun)) != "srun" { // an outer job's stand-in
		srun = cmp.Or(os.Getenv(realSrun), srun)
	}
	srun, _ = filepath.Abs(srun)
	cmd.Env = append(cmd.Env, realSrun+"="+srun, "PATH="+filepath.Dir(s.link)+":"+os.Getenv("PATH"))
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
	args, err := site.Srun{Dir: here, Closed: mounts.ExcludesRoot, Help: sync.OnceValue(func() string {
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
