package site

import (
	"strings"
	"testing"
)

func TestSrunRewrite(t *testing.T) {
	s := Srun{
		Dir:    "/mount/run",
		Closed: func(dir string) bool { return strings.HasPrefix(dir, "/mount") },
		Help: func() string {
			return "  -n, --ntasks=ntasks  number\n  -l, --label  prepend\n      --exclusive[=user]  alone\n  -D, --chdir=path\n      --multi-prog  if set\n      --container  Path\n"
		},
	}
	const enter = `--chdir=/ /bin/sh -c cd "$0" && exec "$@"`
	for args, want := range map[string]string{
		"./a -n 2":                       "--job-name=a @ /mount/run ./a -n 2",
		"-lN 2 -n4 -Kx -K a":             "--job-name=a -lN 2 -n4 -Kx -K @ /mount/run a",
		"--ntasks 4 --x=1 --label a b":   "--job-name=a --ntasks 4 --x=1 --label @ /mount/run a b",
		"--plugin --exclusive a":         "--job-name=a --plugin --exclusive @ /mount/run a",
		"--plugin -- a":                  "--job-name=a --plugin @ /mount/run a",
		"-D sub a":                       "--job-name=a -D sub @ /mount/run/sub a",
		"-n1 a : --chdir /home b":        "--job-name=a -n1 @ /mount/run a : --chdir /home b",
		"-D.. -D/home --multi-prog conf": "-D.. -D/home --multi-prog conf",
		"--container bundle a":           "--job-name=a --container bundle @ /mount/run a",
		"--version":                      "--version",
		"-n":                             "-n",
		"--plugin a":                     "error: --plugin=VALUE",
		"--multi-prog conf":              "error: --chdir outside",
	} {
		got, err := s.Rewrite(strings.Fields(args))
		if cause, refused := strings.CutPrefix(want, "error: "); refused {
			if err == nil || !strings.Contains(err.Error(), cause) {
				t.Errorf("%s gave %q, %v; want %q", args, got, err, want)
			}
		} else if err != nil || strings.Join(got, " ") != strings.Replace(want, "@", enter, 1) {
			t.Errorf("%s gave %q, %v; want %q", args, got, err, want)
		}
	}
}
