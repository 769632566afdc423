# A recipe for Spack 1.0 or later. It has not been run.
#
#   spack repo add packaging/spack/spack_repo/lexfs
#   spack install lexfs        # or, for this checkout: spack dev-build lexfs@main

from spack_repo.builtin.build_systems.makefile import MakefilePackage

from spack.package import EnvironmentModifications, depends_on, join_path, version


class Lexfs(MakefilePackage):
    """A FUSE filesystem that turns a parallel job's scattered writes into large ones."""

    homepage = "https://github.com/lexfs/lexfs"
    git = "https://github.com/lexfs/lexfs.git"

    version("main", branch="main")

    # There is no dependency on MPI, because the interposer is compiled for each MPI at its first use. There is
    # none on libfuse either: only the system's fusermount3 is setuid, and Spack's would hide it.
    depends_on("go@1.26:", type="build")

    build_targets = ["build"]
    sanity_check_is_file = ["bin/lexfs"]

    def setup_build_environment(self, env: EnvironmentModifications) -> None:
        env.set("GOTOOLCHAIN", "local")
        env.set("GOPATH", join_path(self.stage.path, "go"))
        env.set("GOFLAGS", "-modcacherw")  # so that Spack can remove the stage

    @property
    def install_targets(self) -> "list[str]":
        return ["install", f"PREFIX={self.prefix}"]
