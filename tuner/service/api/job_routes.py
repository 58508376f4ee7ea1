"""Jobs and workers."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Path, Query, Response
from starlette.exceptions import HTTPException

from veritune.tuner.service.api import schemas
from veritune.tuner.service.api.answers import answer
from veritune.tuner.service.queue.client import MOST_ORDERS
from veritune.tuner.service.queue.models import Job, Order, Queue, Status, Worker

Id = Annotated[str, Path(description="A job's id, or the start of it.")]
_NO_JOB: dict[int | str, Any] = {404: {"model": schemas.Problem, "description": "There is no such job."}}
_NO_QUEUE: dict[int | str, Any] = {409: {"model": schemas.Problem, "description": "The database is a file."}}


def router(queue: Queue | None) -> APIRouter:
    """Without a queue there are no jobs and no workers."""
    routes = APIRouter(prefix="/v1", tags=["queue"])

    def find(id: str) -> tuple[Queue, Job]:
        if queue is None or (job := queue.job(id)) is None:
            raise HTTPException(404, f'There is no job "{id}". `veritune jobs` lists them.')
        return queue, job

    @routes.get("/jobs", response_model=list[Job])
    def list_jobs(
        status: Annotated[
            list[Status], Query(default_factory=list, description="Only those in these states.")
        ],
        limit: Annotated[int | None, Query(ge=0, lt=2**31, description="At most this many.")] = None,
    ) -> Response:
        """The running jobs, then the queued, oldest first, then the rest, the last to end first."""
        return answer([job.to_json() for job in (queue.jobs(status or None, limit) if queue else ())])

    @routes.post("/jobs", response_model=list[Job], responses=_NO_QUEUE)
    def submit_jobs(orders: Annotated[list[Order], Body(max_length=MOST_ORDERS)]) -> Response:
        """A job for each order. Work that is queued, running or done already gives that job."""
        if queue is None:
            raise HTTPException(409, "The queue lives in Redis, and this server's database is a file.")
        return answer([job.to_json() for job in queue.submit(orders)])

    @routes.get("/jobs/{id}", response_model=Job, responses=_NO_JOB)
    def get_job(id: Id) -> Response:
        """One job, with its progress or its result."""
        return answer(find(id)[1].to_json())

    @routes.post("/jobs/{id}/cancel", response_model=Job, responses=_NO_JOB)
    def cancel_job(id: Id) -> Response:
        """A job that is over stays as it is."""
        found_in, job = find(id)
        return answer(found_in.cancel(job.id).to_json())

    @routes.get("/workers", response_model=list[Worker])
    def list_workers() -> Response:
        """The workers that are alive, by name."""
        return answer([worker.to_json() for worker in (queue.workers() if queue else ())])

    return routes
