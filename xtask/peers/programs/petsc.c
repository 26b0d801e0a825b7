// Solves Poisson's equation on a square grid, whose side is the argument, with four of PETSc's solvers.
#include <petscdmda.h>
#include <petscksp.h>

static PetscErrorCode assemble(DM grid, Mat matrix) {
  DMDALocalInfo own;
  PetscFunctionBeginUser;
  PetscCall(DMDAGetLocalInfo(grid, &own));
  for (PetscInt j = own.ys; j < own.ys + own.ym; j++)
    for (PetscInt i = own.xs; i < own.xs + own.xm; i++) {
      MatStencil around[] = {{.i = i - 1, .j = j}, {.i = i + 1, .j = j}, {.i = i, .j = j - 1}, {.i = i, .j = j + 1}};
      MatStencil row = {.i = i, .j = j};
      PetscCall(MatSetValuesStencil(matrix, 1, &row, 1, &row, &(PetscScalar){4}, INSERT_VALUES));
      for (MatStencil *it = around; it < around + 4; it++)
        if (it->i >= 0 && it->i < own.mx && it->j >= 0 && it->j < own.my)
          PetscCall(MatSetValuesStencil(matrix, 1, &row, 1, it, &(PetscScalar){-1}, INSERT_VALUES));
    }
  PetscCall(MatAssemblyBegin(matrix, MAT_FINAL_ASSEMBLY));
  PetscCall(MatAssemblyEnd(matrix, MAT_FINAL_ASSEMBLY));
  PetscFunctionReturn(PETSC_SUCCESS);
}

static PetscErrorCode solve(const char *name, PCType kind, Mat matrix, Vec answer) {
  KSP solver;
  PC preconditioner;
  Vec source, found;
  PetscReal error;
  PetscFunctionBeginUser;
  PetscCall(MatCreateVecs(matrix, &found, &source));
  PetscCall(MatMult(matrix, answer, source));
  PetscCall(KSPCreate(PETSC_COMM_WORLD, &solver));
  PetscCall(KSPSetOperators(solver, matrix, matrix));
  PetscCall(KSPSetType(solver, KSPCG));
  PetscCall(KSPSetTolerances(solver, 1e-12, 0, PETSC_DEFAULT, 10000));
  PetscCall(KSPGetPC(solver, &preconditioner));
  PetscCall(PCSetType(preconditioner, kind));
  PetscCall(PCFactorSetMatSolverType(preconditioner, MATSOLVERMUMPS));
  PetscCallMPI(MPI_Barrier(PETSC_COMM_WORLD));
  double start = MPI_Wtime();
  PetscCall(KSPSolve(solver, source, found));
  PetscCall(PetscPrintf(PETSC_COMM_WORLD, "PETSc with %s,%f\n", name, (MPI_Wtime() - start) * 1e3));
  PetscCall(VecAXPY(found, -1, answer));
  PetscCall(VecNorm(found, NORM_INFINITY, &error));
  PetscCheck(error < 1e-6, PETSC_COMM_WORLD, PETSC_ERR_NOT_CONVERGED, "%s is off by %g", name, (double)error);
  PetscCall(KSPDestroy(&solver));
  PetscCall(VecDestroy(&source));
  PetscCall(VecDestroy(&found));
  PetscFunctionReturn(PETSC_SUCCESS);
}

int main(int argc, char **argv) {
  PetscInt side = argc > 1 ? atoi(argv[1]) : 60;
  DM grid;
  Mat matrix;
  Vec answer;
  PetscCall(PetscInitialize(NULL, NULL, NULL, NULL));
  PetscCall(DMDACreate2d(PETSC_COMM_WORLD, DM_BOUNDARY_NONE, DM_BOUNDARY_NONE, DMDA_STENCIL_STAR, side, side,
                         PETSC_DECIDE, PETSC_DECIDE, 1, 1, NULL, NULL, &grid));
  PetscCall(DMSetUp(grid));
  PetscCall(DMCreateMatrix(grid, &matrix));
  PetscCall(assemble(grid, matrix));
  PetscCall(DMCreateGlobalVector(grid, &answer));
  PetscCall(VecSetRandom(answer, NULL));
  PetscCall(solve("GAMG", PCGAMG, matrix, answer));
  PetscCall(solve("hypre", PCHYPRE, matrix, answer));
  PetscCall(solve("MUMPS", PCLU, matrix, answer));
  PetscCall(solve("Jacobi", PCJACOBI, matrix, answer));
  PetscCall(VecDestroy(&answer));
  PetscCall(MatDestroy(&matrix));
  PetscCall(DMDestroy(&grid));
  return PetscFinalize();
}
